// What the page can do. Each decision is saved at once, and passes through `save`.

import { EXCLUDED, ask, forgetBroken, isBroken } from "./api.js";
import * as draw from "./draw.js";
import { say } from "./elements.js";
import {
  askedFinding, card, group, isPresent, isSpotCheck, keep, onStage, proposal, state,
  unconfirmed,
} from "./state.js";

// Nobody judges an image in less. What comes sooner is a bounce, or was meant for the one before.
const LOOK_MS = { least: 350, each: 100, most: 2000 };

let queue = Promise.resolve();
let waiting = 0;

// Run the actions one after another, so that each finds the page as the last one left it.
export function enqueue(action) {
  document.body.ariaBusy = ++waiting > 0;
  queue = queue.then(async () => {
    try {
      await action();
      if (state.shown) await show();
    } catch (error) {
      say("error", error.message);
    }
    document.body.ariaBusy = --waiting > 0;
  });
}

export async function start() {
  state.run = await ask("run");
  state.place.filters ??= { goal: state.run.goal, site: "", label: "", show: "waiting", search: "" };
  draw.drawRun();
  await load();
}

// Without a turn, the page keeps its images.
async function load(turn = { rows: state.place.rows }) {
  const { place } = state;
  const number = (text) => (text === "" ? null : Number(text));
  const { site, label } = place.filters;
  state.tiles = place.grid ? draw.tilesThatFit() : 1;
  const view = { ...place.filters, site: number(site), label: number(label), count: state.tiles };
  state.shown = await ask("show", { ...view, ...turn });
  say("error", "");
  forgetBroken();
  const rows = state.shown.cards.map(({ row }) => row);
  if (String(rows) !== String(place.rows)) {
    Object.assign(state, { wholeGroup: false, opened: null, since: new Map() });
    place.present = [];
  }
  place.rows = rows;
  if (!turn.rows) place.skipped = [];
  if (!rows.includes(place.current)) place.current = rows[0] ?? null;
}

async function show() {
  keep();
  draw.render();
  const fresh = onStage().filter(({ row }) => !state.since.has(row));
  await Promise.allSettled(fresh.map(({ row }) => draw.picture(row).decode()));
  const now = performance.now();
  for (const { row } of fresh) if (!isBroken(draw.picture(row))) state.since.set(row, now);
  if (fresh.length) draw.render();
  draw.fetchEarly();
}

// Say why a key or click of the time `at` cannot decide these images, if it cannot.
function objection(choices, at) {
  const rows = choices.map(([{ row }]) => row);
  if (!rows.every((row) => onStage().some((each) => each.row === row))) {
    return "Go back to the image before you decide.";
  }
  const lost = choices.filter(([{ row }]) => !state.since.has(row));
  if (lost.some(([, label]) => label !== EXCLUDED) || (lost.length && rows.length > 1)) {
    return "An image that cannot be shown can only be skipped or excluded, and by itself.";
  }
  const look = Math.min(Math.max(LOOK_MS.least, LOOK_MS.each * rows.length), LOOK_MS.most);
  const isEarly = rows.some((row) => at - (state.since.get(row) ?? state.savedAt) < look);
  const isBounce = rows.length > 1 && at - state.savedAt < LOOK_MS.least;
  return isEarly || isBounce ? "That came too soon to be meant for this, and was not saved." : "";
}

// `choices` pairs cards with a class or EXCLUDED. Return whether they were saved.
async function save(choices, at) {
  const refusal = objection(choices, at);
  if (refusal) return say("status", refusal);
  const labels = Object.fromEntries(choices.map(([{ row }, label]) => [row, label]));
  const { step } = await ask("decide", { labels }).catch((error) => {
    throw new Error(`That decision was not saved. ${error.message}`);
  });
  remember(step);
  Object.assign(state, { savedAt: performance.now(), opened: null, wholeGroup: false });
  say("status", draw.savedText(choices));
  return true;
}

function remember(step) {
  state.steps.push({ step, place: structuredClone(state.place) });
  keep();
}

// `labelOf` gives an image's class or EXCLUDED, and null to leave it out. With `then` 0, stay.
async function decide(labelOf, at, then = 1) {
  if (!card()) return;
  const choices = (state.wholeGroup ? group() : [card()]).map((each) => [each, labelOf(each)]);
  if (choices[0][1] === null || !(await save(choices.filter(([, x]) => x !== null), at))) return;
  if (!state.place.grid && then) return nextPage();
  await load();
  move(then);
}

const nextPage = () => load({ after: state.place.rows.at(-1) });

function move(by) {
  const { place } = state;
  place.current = place.rows[place.rows.indexOf(place.current) + by] ?? place.current;
}

function pass() {
  remember();
  say("status", "Nothing was saved.");
  return nextPage();
}

// Each gets the time of its key or click, and what that pointed at.
export const ACTIONS = {
  keep: (at) => decide(({ given }) => given, at),
  accept: (at) => decide(() => card().suggested, at),
  exclude: (at) => decide(() => EXCLUDED, at),
  choose: (at, label) => decide(() => label, at),
  switch(at, finding) {
    if (!card() || 2 * finding >= state.run.classes.length) return;
    if (state.wholeGroup && finding !== askedFinding()) {
      return say("status", "A group is decided only on the finding that is asked about.");
    }
    const choice = 2 * finding + !isPresent(finding);
    if (!isSpotCheck()) return decide(() => choice, at, 0);
    const others = state.place.present.filter((each) => each !== finding);
    state.place.present = isPresent(finding) ? others : [...others, finding];
  },
  typed(at) {
    if (card()) state.since.set(card().row, at); // An Enter that ends the word comes too soon.
    say("status", "Set the findings with their switches, or with the keys 1 to 9.");
  },
  answer(at) {
    const findings = [...Array(state.run.classes.length / 2).keys()];
    return decide(() => findings.map((each) => 2 * each + isPresent(each)), at);
  },
  flip(at) {
    const { given, suggested, decided } = card();
    return decide(() => ((decided ?? proposal(card())) === suggested ? given : suggested), at, 0);
  },
  skip() {
    if (!state.place.grid) return card() && pass();
    remember();
    state.place.skipped.push(state.place.current);
    move(1);
  },
  async confirm(at) {
    const choices = unconfirmed().map((each) => [each, proposal(each)]);
    if (!choices.length) return ACTIONS.next();
    if (await save(choices, at)) await nextPage();
  },
  next: () => card() && pass(),
  previous: () => state.shown.earlier && load({ before: state.place.rows[0] ?? -1 }),
  first: () => load({}),
  move: (_, by) => move(by),
  select(_, row) {
    if (row === state.place.current || state.wholeGroup) state.opened = row;
    else state.place.current = row;
  },
  open: (_, row) => (state.opened = row ?? state.place.current),
  close: () => (state.opened === null ? (state.wholeGroup = false) : (state.opened = null)),
  group() {
    state.wholeGroup = !state.wholeGroup && !state.place.grid && Boolean(card()) && group().length > 1;
    state.opened = null;
  },
  grid() {
    Object.assign(state, { opened: null, wholeGroup: false });
    state.place.grid = !state.place.grid;
    return load({ rows: card() ? [card().row] : [] });
  },
  filter(_, filters) {
    if (JSON.stringify(filters) === JSON.stringify(state.place.filters)) return;
    state.place.filters = filters;
    return load({});
  },
  refresh: () => card() && load(),
  async undo() {
    const last = state.steps.at(-1);
    if (!last) {
      const earlier = isSpotCheck() ? "" : " To change an earlier decision, show the reviewed images.";
      return say("status", `There is nothing to undo in this tab.${earlier}`);
    }
    const overtaken = last.step && !(await ask("undo", { step: last.step })).rows.length;
    say("status", overtaken ? "That was decided again elsewhere, and stays so." : "Undone.");
    Object.assign(state, { place: state.steps.pop().place, opened: null, wholeGroup: false });
    state.since = new Map();
    draw.drawFilters();
    await load();
  },
};
