// Choose a class by typing a part of its name.

import { $, element } from "./draw.js";

const MOST_LISTED = 50;

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();

export class Picker {
  #classes;
  #folded;
  #listed = [];
  #active = -1;

  constructor(classes, choose) {
    this.#classes = classes;
    this.#folded = classes.map(folded);
    $("query").addEventListener("input", () => this.#list());
    $("query").addEventListener("keydown", (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing || !(step || event.key === "Enter")) return;
      event.preventDefault();
      event.stopPropagation();
      if (step) this.#activate(Math.max(0, Math.min(this.#active + step, this.#listed.length - 1)));
      else if (this.#active in this.#listed && !event.repeat) choose(this.#listed[this.#active]);
    });
    $("classes").addEventListener("click", ({ target }) => {
      const option = target.closest("li");
      if (option) choose(Number(option.dataset.number));
    });
  }

  get isOpen() {
    return !$("picker").hidden;
  }

  open() {
    this.#show(true);
    $("query").value = "";
    this.#list();
    $("query").focus();
  }

  close() {
    this.#show(false);
    $("work").focus();
  }

  #show(open) {
    $("picker").hidden = !open;
    $("choices").hidden = open;
    document.querySelector("[data-action=pick]").ariaPressed = open;
  }

  // The name as typed leads, then names that start so, then those with a word that does.
  #list() {
    const typed = $("query").value.trim();
    const query = folded(typed);
    const ranked = [[], [], [], [], []];
    this.#folded.forEach((name, number) => {
      const at = name.indexOf(query);
      if (at < 0) return;
      const startsWord = /[\s_/-]/.test(name[at - 1]);
      const tests = [this.#classes[number] === typed, name === query, at === 0, startsWord, true];
      ranked[tests.indexOf(true)].push(number);
    });
    const found = ranked.flat();
    this.#listed = found.slice(0, MOST_LISTED);
    $("classes").replaceChildren(
      ...this.#listed.map((number) => {
        const option = element("li", { id: `class-${number}`, role: "option", dir: "auto" });
        option.append(this.#classes[number]);
        option.dataset.number = number;
        return option;
      }),
    );
    const more = found.length - this.#listed.length;
    $("more").textContent = more ? `${more.toLocaleString("en")} more. Type to narrow the list.` : "";
    if (!found.length) $("more").textContent = "No class has that in its name.";
    // Nothing is chosen beforehand, so that a stray Enter decides nothing.
    this.#activate(query ? 0 : -1);
  }

  #activate(position) {
    const options = [...$("classes").children];
    this.#active = position;
    options.forEach((option, n) => (option.ariaSelected = n === position));
    $("query").setAttribute("aria-activedescendant", options[position]?.id ?? "");
    options[position]?.scrollIntoView({ block: "nearest" });
  }
}
