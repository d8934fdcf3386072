// The one place where keys and clicks become actions.

import { ACTIONS, enqueue, start } from "./actions.js";
import * as draw from "./draw.js";
import { $ } from "./elements.js";
import * as picker from "./picker.js";
import { card, isPicking, isSpotCheck, isTyping, showsAnother, showsTiles, state } from "./state.js";
import * as viewer from "./viewer.js";

// A reviewed label is trusted for ever, so the page saves only what the person can have seen.
const DOUBLE_CLICK = { milliseconds: 400, pixels: 20 };
const BOUNCE_MS = 100;
const LETTERS = {
  k: "keep", a: "accept", c: "pick", x: "exclude", s: "skip",
  u: "undo", g: "grid", w: "group", o: "open", "/": "search",
};
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOMS = { "+": "zoomIn", "=": "zoomIn", "-": "zoomOut", 0: "fit" };

// These do not wait their turn, since they settle where the next key goes.
const AT_ONCE = {
  pick: () => setPicking(!state.picking && Boolean(card()) && !showsAnother()),
  highlight: (_, by) => picker.highlight(by),
  offerExclusion: () => picker.offerExclusion(),
  chosen(at, label) {
    if (label === undefined) return;
    setPicking(false);
    dispatch("choose", at, label);
  },
  aimAtExclude: () => document.querySelector("[data-action=exclude]").focus(),
  clear: () => picker.clear(),
  search: () => $("search").focus(),
  leave: () => draw.focusWork(),
  zoomIn: () => viewer.zoom(1.5),
  zoomOut: () => viewer.zoom(1 / 1.5),
  fit: () => viewer.reset(),
  pan: (_, [x, y]) => viewer.pan(-60 * x, -60 * y),
};
const MAY_REPEAT = ["move", "highlight", "zoomIn", "zoomOut", "pan", "select", "open"];

function dispatch(name, at, value) {
  if (!state.shown) return;
  if (name in AT_ONCE) return AT_ONCE[name](at, value);
  if (name === "exclude") draw.focusWork(); // So that the next Enter does not exclude too.
  if (name === "exclude" || name === "skip" || name === "next") setPicking(false);
  enqueue(() => ACTIONS[name](at, value));
}

function setPicking(picking) {
  state.picking = picking;
  picker.clear();
  draw.drawPicker();
  draw.focusWork();
}

// Return an action's name and its value, or nothing if the key is the browser's.
function actionOfKey(event) {
  const { target } = event;
  // On a keyboard without Latin letters, take the key in that letter's place.
  const key = /^[^ -~]$/.test(event.key) ? event.code.replace("Key", "") : event.key;
  if (event.isComposing) return;
  if (target.closest("#filters")) {
    return (key === "Escape" || (key === "Enter" && target === $("search"))) && ["leave"];
  }
  if (key === "Enter" && isSpotCheck() && target.matches("[role=switch], #work")) {
    if (!isTyping()) return ["answer"];
  }
  if (target.matches("button") && (key === "Enter" || key === " ")) return;
  if (target.type === "range" && key in ARROWS) return;
  const hasText = isPicking() && $("query").value !== "";
  if (event.ctrlKey || event.metaKey) return key === "z" && !hasText && ["undo"];
  if (key in ZOOMS && event.altKey === isPicking()) return [ZOOMS[key]];
  if (event.altKey) return;
  if (key in ARROWS && event.shiftKey && !hasText) return ["pan", ARROWS[key]];
  if (isPicking()) return actionInPicker(key, hasText);
  if (key === "Escape") return ["close"];
  if (!card() && key === "Enter") return !$("unskip").hidden && ["first"];
  if (key === "PageDown" || key === "PageUp") return [key === "PageUp" ? "previous" : "next"];
  if (state.place.grid && showsTiles() && card()) {
    const [x, y] = ARROWS[key] ?? [];
    if (key in ARROWS) return ["move", x + y * draw.columns()];
    if (key === " " || key === "Enter") return [key === " " ? "flip" : "confirm"];
  } else if (key in ARROWS && (viewer.isZoomed() || state.opened !== null)) {
    return ["pan", ARROWS[key]];
  } else if (key === "ArrowLeft" || key === "ArrowRight") {
    return [key === "ArrowLeft" ? "previous" : "next"];
  }
  if (state.run.findings && /^[1-9]$/.test(key)) return ["switch", key - 1];
  // Someone may type a finding's name, as they would a class's.
  if (isSpotCheck()) return key === "Delete" ? ["aimAtExclude"] : /^[a-z]$/i.test(key) && ["typed"];
  const name = LETTERS[key.toLowerCase()];
  return name && [name];
}

// Wherever the focus has strayed, no key is a shortcut while the picker is open.
function actionInPicker(key, hasText) {
  if (key === "Tab" || key === "Shift") return;
  $("query").focus(); // A letter then lands there.
  if (key === "Escape") return [isSpotCheck() ? "clear" : "pick"];
  if (key === "Enter") return ["chosen", picker.highlighted()];
  if (key === "ArrowDown" || key === "ArrowUp") return ["highlight", ARROWS[key][1]];
  if (hasText || !isSpotCheck()) return;
  return { Delete: ["offerExclusion"], ArrowRight: ["skip"], ArrowLeft: ["previous"] }[key];
}

let byPointer = false;
let lastClick;
let lastKey;

// A touch screen may not count its taps.
function isSecondClick(event) {
  const last = lastClick;
  lastClick = event;
  if (!last || !event.detail) return false;
  const distance = Math.hypot(event.clientX - last.clientX, event.clientY - last.clientY);
  const isSoon = event.timeStamp - last.timeStamp < DOUBLE_CLICK.milliseconds;
  return event.detail > 1 || (isSoon && distance < DOUBLE_CLICK.pixels);
}

addEventListener("pointerdown", () => (byPointer = true));
addEventListener("keydown", (event) => {
  byPointer = false;
  const isBounce = event.code === lastKey?.code && event.timeStamp - lastKey.timeStamp < BOUNCE_MS;
  lastKey = event;
  const [name, value] = (state.shown && actionOfKey(event)) || [];
  if (!name) return;
  event.preventDefault();
  if (!(event.repeat || isBounce) || MAY_REPEAT.includes(name)) dispatch(name, event.timeStamp, value);
});
addEventListener("click", (event) => {
  const isSecond = isSecondClick(event);
  const { action, value } = event.target.closest("[data-action]")?.dataset ?? {};
  if (!action) return;
  if (byPointer) draw.focusWork(); // So that Enter does not press it again.
  if (isSecond && !MAY_REPEAT.includes(action)) return;
  dispatch(action, event.timeStamp, value && Number(value));
});
$("filters").addEventListener("submit", (event) => event.preventDefault());
$("filters").addEventListener("input", (event) => {
  if (byPointer && event.target !== $("search")) draw.focusWork();
  dispatch("filter", event.timeStamp, Object.fromEntries(new FormData($("filters"))));
});
// Another tab may have decided these images meanwhile, and another size fits other tiles.
document.addEventListener("visibilitychange", () => document.hidden || dispatch("refresh"));
addEventListener("resize", () => state.place.grid && dispatch("refresh"));

enqueue(start);
