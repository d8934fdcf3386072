// What the keys and buttons do. The page moves on only after the server has saved a decision.

import { EXCLUDED, ask, image, isBroken, token } from "./api.js";
import * as draw from "./draw.js";
import { $, SKIPPED, say } from "./draw.js";
import { Picker } from "./picker.js";

const TILE = { width: 150, height: 165, mostInLine: 10 };
const FETCHED_EARLY = 2;
const STEPS_KEPT = 500;

const run = await ask("run").catch((error) => {
  say("error", error.message);
  throw error;
});
const spotCheck = run.kind === "spot_check";
const picker = new Picker(run.classes, pick);

// What can be undone in this tab, oldest first: the server's name of a step, the rows passed,
// the rows as they were shown, and those that a grid had marked to skip.
const steps = JSON.parse(sessionStorage.getItem(token) ?? "[]");
const passed = new Set();
const marks = new Map(); // What the grid will record for a row, where that is not the default.

let grid = null; // Its columns and rows, while it is on.
let view, shown;
let cards = [];
let pictures = [];
let current = 0;
let busy = false;
let outdated = false;

// A key that comes before the next image is seen was not meant for it, so it is dropped.
async function exclusively(work) {
  if (busy) return;
  document.body.ariaBusy = busy = true;
  try {
    await work();
    while (outdated) await load();
    say("error", "");
  } catch (error) {
    say("error", error.message);
  } finally {
    document.body.ariaBusy = busy = false;
  }
}

function reload() {
  outdated = true;
  return exclusively(() => {});
}

async function load(first = []) {
  outdated = false;
  const chosen = (id) => ($(id).value === "" ? null : Number($(id).value));
  const count = grid ? grid.columns * grid.rows : 1;
  const size = grid ? "small" : "large";
  view = {
    goal: $("goal").value,
    site: chosen("site"),
    label: chosen("class"),
    reviewed: $("show").value === "reviewed",
    passed: [...passed],
    first,
    count: count + (grid ? count : FETCHED_EARLY),
  };
  shown = await ask("show", view);
  const currentRow = first[0] ?? cards[current]?.row;
  cards = shown.cards.slice(0, count);
  pictures = cards.map((card) => image(card.row, size));
  current = Math.max(0, cards.findIndex((card) => card.row === currentRow));
  render();
  await Promise.allSettled(pictures.map((picture) => picture.decode()));
  if (pictures.some(isBroken)) render();
  for (const card of shown.cards.slice(count)) {
    image(card.row, size);
    if (!spotCheck && !grid) [card.given, card.suggested].map((n) => draw.examplesOf(shown, card, n));
  }
}

function render() {
  const wasEnded = $("work").hidden;
  draw.drawProgress(run, view, shown);
  $("work").hidden = !cards.length;
  $("end").hidden = cards.length > 0;
  document.body.classList.toggle("grid", grid !== null);
  document.querySelector("[data-action=grid]").ariaPressed = grid !== null;
  if (!cards.length) {
    draw.drawEnd(view, shown);
    if (!document.activeElement.closest("#filters")) $("end").focus();
    return;
  }
  const visible = pictures.map((picture) => (isBroken(picture) ? draw.missing() : picture));
  const tile = (card, n) => draw.tile(run, card, visible[n], markOf(n), n === current);
  $("stage").replaceChildren(...(grid ? cards.map(tile) : visible.slice(0, 1)));
  const marked = cards.filter((_, n) => markOf(n) !== SKIPPED).length;
  $("confirm").textContent = `Confirm ${draw.images(marked)}`;
  if (!spotCheck) draw.drawChoices(run, shown, cards[current]);
  else if (wasEnded) picker.open();
}

function markOf(position) {
  const card = cards[position];
  if (marks.has(card.row)) return marks.get(card.row);
  if (isBroken(pictures[position])) return SKIPPED;
  return card.decided ?? (card.flagged || card.given === null ? card.suggested : card.given);
}

// `choices` pairs cards with a class, EXCLUDED or SKIPPED.
function record(choices) {
  return exclusively(async () => {
    const decided = choices.filter(([, label]) => label !== SKIPPED);
    const labels = Object.fromEntries(decided.map(([card, label]) => [card.row, label]));
    const saved = decided.length
      ? await ask("decide", { labels }).catch((error) => {
          throw new Error(`That decision was not saved. ${error.message}`);
        })
      : {};
    // Among the reviewed images, one that is decided again would otherwise stay in front.
    const rows = choices.filter(([, l]) => view.reviewed || l === SKIPPED).map(([c]) => c.row);
    for (const row of rows) passed.add(row);
    for (const [card, label] of choices) if (!grid || label === SKIPPED) marks.delete(card.row);
    const order = choices.map(([card]) => card.row);
    const skipped = grid ? order.filter((_, n) => choices[n][1] === SKIPPED) : [];
    steps.push({ step: saved.step, passed: rows, order, skipped });
    keepSteps();
    say("status", recorded(decided));
    await load();
  });
}

function recorded(decided) {
  if (decided.length !== 1) return decided.length ? `Saved ${decided.length} decisions.` : "Skipped.";
  const [[card, label]] = decided;
  const what = label === EXCLUDED ? "excluded" : run.classes[label];
  if (spotCheck || label === EXCLUDED) return `Saved: ${what}.`;
  const { verb } = draw.describe(run, card, label);
  return `Saved: ${label === card.given ? "kept" : verb} ${what}.`;
}

function keepSteps() {
  sessionStorage.setItem(token, JSON.stringify(steps.slice(-STEPS_KEPT)));
}

function choose(label) {
  if (!cards.length || label === null || busy) return;
  if (label !== SKIPPED && label !== EXCLUDED && isBroken(pictures[current])) {
    return say("status", "An image that cannot be shown can only be skipped or excluded.");
  }
  if (!grid) return record([[cards[0], label]]);
  marks.set(cards[current].row, label);
  move(1);
}

function pick(label) {
  if (busy) return;
  if (spotCheck) picker.open();
  else picker.close();
  choose(label);
}

function move(by) {
  if (current + by in cards) current += by;
  render();
}

function toggle() {
  const { row, given, suggested } = cards[current];
  if (isBroken(pictures[current])) return;
  marks.set(row, markOf(current) === suggested ? (given ?? SKIPPED) : suggested);
  render();
}

// As many tiles as fit, so that nothing is confirmed unseen.
function fitGrid() {
  const fitting = (room, side) => Math.max(2, Math.min(Math.floor(room / side), TILE.mostInLine));
  const columns = fitting($("stage").clientWidth || innerWidth / 2, TILE.width);
  const rows = fitting($("stage").clientHeight || innerHeight / 2, TILE.height);
  $("stage").style.setProperty("--columns", columns);
  $("stage").style.setProperty("--rows", rows);
  return { columns, rows };
}

const ACTIONS = {
  keep: () => choose(cards[current]?.given),
  accept: () => choose(cards[current]?.suggested),
  exclude: () => pick(EXCLUDED),
  skip: () => pick(SKIPPED),
  pick: () => (picker.isOpen ? picker.close() : cards.length && picker.open()),
  confirm: () => grid && cards.length && record(cards.map((card, n) => [card, markOf(n)])),
  grid: () =>
    exclusively(() => {
      grid = grid ? null : fitGrid();
      return load();
    }),
  unskip() {
    passed.clear();
    reload();
  },
  undo: () =>
    exclusively(async () => {
      const last = steps.at(-1);
      if (!last) {
        const earlier = spotCheck ? "" : " To change an earlier decision, show the reviewed images.";
        return say("status", `There is nothing to undo in this tab.${earlier}`);
      }
      const { rows } = last.step ? await ask("undo", { step: last.step }) : { rows: [] };
      steps.pop();
      keepSteps();
      for (const row of last.passed) passed.delete(row);
      for (const row of last.skipped) marks.set(row, SKIPPED);
      const overtaken = last.step && !rows.length;
      say("status", overtaken ? "That was decided again elsewhere, and stays so." : "Undone.");
      await load(last.order.filter((row) => rows.includes(row) || last.passed.includes(row)));
    }),
};

const LETTERS = { k: "keep", a: "accept", c: "pick", x: "exclude", s: "skip", u: "undo", g: "grid" };

function actionFor(event) {
  // On a keyboard without Latin letters, take the key in that letter's place.
  const key = /^[^ -~]$/.test(event.key) ? event.code.replace("Key", "") : event.key;
  const letter = key.toLowerCase();
  const typing = event.target === $("query");
  if (event.altKey || (typing && $("query").value && key !== "Escape")) return;
  if (event.ctrlKey || event.metaKey) return letter === "z" && !event.shiftKey && ACTIONS.undo;
  if (event.target.matches("select")) return key === "Escape" && (() => $("work").focus());
  if (event.target.matches("button") && (key === "Enter" || key === " ")) return;
  if (key === "Enter" && !$("end").hidden && !$("unskip").hidden) return ACTIONS.unskip;
  if (key === "Escape") return () => (spotCheck ? picker.open() : picker.close());
  if (spotCheck) {
    if (key.length === 1) $("query").focus(); // The letter then lands there.
    return { Delete: ACTIONS.exclude, ArrowRight: ACTIONS.skip }[key];
  }
  if (typing) return;
  if (!grid || !cards.length) return ACTIONS[LETTERS[letter]];
  const by = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid.columns, ArrowDown: grid.columns }[key];
  return by ? () => move(by) : ({ " ": toggle, Enter: ACTIONS.confirm }[key] ?? ACTIONS[LETTERS[letter]]);
}

let byPointer = false;

addEventListener("pointerdown", () => (byPointer = true));
addEventListener("keydown", (event) => {
  byPointer = false;
  const action = actionFor(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down may move about the grid, but decides only once.
  if (!event.repeat || (grid && event.key.startsWith("Arrow"))) action();
});
addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  const position = [...$("stage").children].indexOf(target.closest(".tile"));
  if (button && byPointer) $("work").focus(); // So that Enter does not press it again.
  if (button) ACTIONS[button.dataset.action]();
  else if (position === current) toggle();
  else if (position >= 0) move(position - current);
});
$("filters").addEventListener("change", ({ target }) => {
  if (target === $("show")) passed.clear();
  if (byPointer) target.blur();
  marks.clear();
  reload();
});
// Another tab may have decided this image meanwhile.
document.addEventListener("visibilitychange", () => document.hidden || reload());

draw.drawRun(run);
if (spotCheck) picker.open();
reload();
