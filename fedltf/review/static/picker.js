// The list of classes, narrowed by a part of a name.

import { EXCLUDED } from "./api.js";
import { $, button, element } from "./elements.js";

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().trim();

let classes = [];
let listed = [];
let active; // The highlighted class, or EXCLUDED.

export function setClasses(names) {
  classes = names.map((name, number) => {
    const data = { action: "chosen", value: number };
    const option = element("li", { id: `class-${number}`, role: "option", dir: "auto", data }, name);
    return { name, number, option, key: folded(name) };
  });
  list();
}

export function clear() {
  if ($("query").value === "") return activate();
  $("query").value = "";
  list();
}

export const highlighted = () => active;

// Delete is also the key that mends a typing error, so it takes an Enter to exclude.
export const offerExclusion = () => activate(EXCLUDED);

export function highlight(by) {
  const position = listed.findIndex(({ number }) => number === active) + by;
  activate(listed[Math.max(0, Math.min(position, listed.length - 1))]?.number);
}

// The name as typed leads, then names that start so, then those with a word that does.
function list() {
  const typed = $("query").value.trim();
  const query = folded(typed);
  const ranked = [[], [], [], [], []];
  for (const each of classes) {
    const at = each.key.indexOf(query);
    if (at < 0) continue;
    const startsWord = /[\s_/-]/.test(each.key[at - 1]);
    ranked[[each.name === typed, each.key === query, at === 0, startsWord, true].indexOf(true)].push(each);
  }
  listed = ranked.flat();
  $("classes").replaceChildren(...listed.map(({ option }) => option));
  // Nothing is chosen beforehand, so that a stray Enter decides nothing.
  activate(query ? listed[0]?.number : undefined);
}

function activate(number) {
  classes[active]?.option.removeAttribute("aria-selected");
  active = number;
  const option = classes[active]?.option;
  option?.setAttribute("aria-selected", "true");
  option?.scrollIntoView({ block: "nearest" });
  $("query").setAttribute("aria-activedescendant", option?.id ?? "");
  button("exclude").classList.toggle("offered", active === EXCLUDED);
  const none = listed.length ? "" : "No class has that in its name.";
  $("hint").textContent = active === EXCLUDED ? "Press Enter to exclude this image." : none;
}

$("query").addEventListener("input", list);
