// All that the page knows, and what follows from it. Only actions.js changes it.

import { token } from "./api.js";

export const SKIPPED = "skipped";

const STEPS_KEPT = 500;
const kept = JSON.parse(sessionStorage.getItem(token) ?? "{}");

export const state = {
  // Where this tab is. A reload keeps it, and an undo goes back to an earlier one.
  place: kept.place ?? {
    filters: null,
    grid: false,
    rows: [],
    current: null,
    present: [], // In a spot check, the findings that are switched on and not yet saved.
    skipped: [], // The tiles that confirming the page leaves out.
  },
  steps: kept.steps ?? [], // Oldest first: a place, and the server's name for what was saved there.
  run: null,
  shown: null, // The server's answer for this place.
  tiles: 1,
  picking: false,
  wholeGroup: false,
  opened: null, // The row that is shown large in place of the page.
  since: new Map(), // When each picture of this page came on screen.
  savedAt: -Infinity,
};

export function keep() {
  const { place, steps } = state;
  sessionStorage.setItem(token, JSON.stringify({ place, steps: steps.slice(-STEPS_KEPT) }));
}

export const isSpotCheck = () => state.run.kind === "spot_check";
export const isTyping = () => isSpotCheck() && !state.run.findings;
export const isPicking = () => Boolean(card()) && (state.picking || isTyping());
export const card = () => state.shown?.cards.find(({ row }) => row === state.place.current);

// An image that has a decision of its own, such as a blurred one that was excluded, keeps it.
export const group = () => [
  card(),
  ...(card().group ?? []).filter(({ decided }) => decided === null || decided === card().decided),
];

// The images that the stage shows. No decision can be about another.
export function onStage() {
  if (!card()) return [];
  if (state.opened !== null) return [state.opened === card().row ? card() : { row: state.opened }];
  return state.wholeGroup ? group() : state.shown.cards;
}

export const showsTiles = () => state.opened === null && (state.wholeGroup || state.place.grid);
export const showsAnother = () => state.opened !== null && state.opened !== card()?.row;

// What confirming the page would save for a tile.
export function proposal({ row, flagged, given, suggested }) {
  if (state.place.skipped.includes(row) || !state.since.has(row)) return SKIPPED;
  return (flagged || given === null ? suggested : given) ?? SKIPPED;
}

export const unconfirmed = () =>
  state.shown.cards.filter((each) => each.decided === null && proposal(each) !== SKIPPED);

// A finding has two choices: 2n for absent and 2n + 1 for present.
export const askedFinding = () => card().row % (state.run.classes.length / 2);

// True or false; null if the finding was not assessed.
export function isPresent(finding) {
  if (isSpotCheck()) return state.place.present.includes(finding);
  const { given, decided } = card().findings[finding];
  const choice = decided !== null && decided >= 0 ? decided : given;
  return choice === null ? null : choice % 2 === 1;
}
