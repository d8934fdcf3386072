// Put the state on the page.

import { EXCLUDED, image, isBroken } from "./api.js";
import { $, button, element, say } from "./elements.js";
import * as picker from "./picker.js";
import {
  SKIPPED, askedFinding, card, group, isPicking, isPresent, isSpotCheck, onStage, proposal,
  showsAnother, showsTiles, state, unconfirmed,
} from "./state.js";
import * as viewer from "./viewer.js";

const EXAMPLES = 4;
const TILE = { least: 150, most: 320, picture: 115, letter: 8, line: 18, mostInLine: 10 }; // Pixels.
const EXPLANATIONS = {
  labels: "The likeliest errors come first, which corrects the most labels.",
  model: "The images that the model is least sure of come first, since it learns most from those.",
  reviewed: "Your decisions, newest first. Decide again to change one.",
  grid: "A ticked tile is saved. The others are proposals, until you confirm them.",
  spotCheck:
    "These held-out images are drawn at random. Their labels, names and predictions are hidden, " +
    "so that your answers measure the model fairly.",
};

const number = (count) => count.toLocaleString("en");
const images = (count) => `${number(count)} ${count === 1 ? "image" : "images"}`;
const isWaiting = () => state.place.filters.show === "waiting";

export function picture(row) {
  return image(row, showsTiles() ? "small" : "large");
}

export function drawRun() {
  const { run } = state;
  document.body.classList.add(isSpotCheck() ? "spot-check" : "suspects");
  document.body.classList.toggle("findings", run.findings);
  const findings = run.findings ? run.classes.filter((_, choice) => choice % 2) : [];
  $("switches").append(...findings.map(findingSwitch));
  $("title").textContent = isSpotCheck() ? "Spot check" : "Review labels";
  $("name").textContent = run.name;
  document.title = `${$("title").textContent}: ${run.name}`;
  $("site").append(...run.sites.map((name, n) => new Option(name, n)));
  $("site").parentElement.hidden = run.sites.length < 2;
  $("label").append(...run.classes.map((name, n) => new Option(name, n)));
  $("next-step").textContent = run.next_step;
  $("command").textContent = run.command;
  $("work").hidden = false;
  picker.setClasses(run.classes);
  drawFilters();
}

function findingSwitch(name, finding) {
  const properties = { type: "button", role: "switch", data: { action: "switch", value: finding } };
  const key = finding < 9 ? [element("kbd", {}, finding + 1)] : [];
  return element("button", properties, element("bdi", {}, name), ...key);
}

function drawSwitches() {
  const names = state.run.classes;
  const question = isSpotCheck() ? "Which findings are there?" : `Is there ${names[2 * askedFinding() + 1]}?`;
  say("question", question);
  [...$("switches").children].forEach((each, finding) => {
    const { decided = null, flagged } = card().findings?.[finding] ?? {};
    each.ariaChecked = isPresent(finding) ?? false;
    each.title = isPresent(finding) === null ? "Not assessed" : "";
    each.classList.toggle("unassessed", isPresent(finding) === null);
    each.classList.toggle("reviewed", decided !== null && decided !== EXCLUDED);
    each.classList.toggle("flagged", Boolean(flagged) && decided === null);
  });
}

export function drawFilters() {
  for (const [id, value] of Object.entries(state.place.filters)) $(id).value = value;
}

// As many as fit with their classes' whole names, so that nothing is confirmed unseen.
export function tilesThatFit() {
  const text = TILE.letter * Math.max(...state.run.classes.map((name) => name.length + 2));
  const width = Math.max(TILE.least, Math.min(text / 2, TILE.most));
  const height = TILE.picture + 2 * TILE.line * Math.ceil(text / width) + 14;
  const fitting = (room, side) => Math.max(1, Math.min(Math.floor(room / side), TILE.mostInLine));
  const { clientWidth, clientHeight } = $("stage");
  const across = fitting(clientWidth || innerWidth / 2, width);
  $("tiles").dataset.columns = across;
  return across * fitting(clientHeight || innerHeight / 2, height);
}

export const columns = () => Number($("tiles").dataset.columns);

export function focusWork() {
  $(!card() ? "end" : isPicking() ? "query" : "work").focus();
}

export function render() {
  const { shown, place } = state;
  const hasChanged = $("work").hidden === Boolean(card());
  $("work").hidden = !card();
  $("end").hidden = Boolean(card());
  document.body.classList.toggle("grid", place.grid && state.opened === null);
  button("grid").ariaPressed = place.grid;
  button("previous").disabled = !shown.earlier;
  button("next").disabled = !card();
  drawProgress();
  drawPicker();
  if (!card()) drawEnd();
  else if (!isSpotCheck()) drawChoices(card());
  if (card() && state.run.findings) drawSwitches();
  drawStage();
  const focused = document.activeElement;
  const isLost = focused === document.body || !focused.checkVisibility() || focused.disabled;
  if (isLost || (hasChanged && !focused.closest("#filters"))) focusWork();
}

export function drawPicker() {
  $("picker").hidden = !isPicking();
  $("choices").hidden = isPicking();
  button("pick").ariaPressed = isPicking();
}

function drawProgress() {
  const { shown, place } = state;
  const byFlags = isWaiting() && place.filters.goal === "labels" && shown.flagged_done < shown.flagged;
  const [value, max] = byFlags ? [shown.flagged_done, shown.flagged] : [shown.reviewed, shown.total];
  const parts = [`${number(value)} of ${number(max)} ${isSpotCheck() ? "answered" : "reviewed"}`];
  if (byFlags) parts[0] = `${number(value)} of ${number(max)} flagged ${state.run.findings ? "findings" : "images"} reviewed`;
  else if (shown.flagged && shown.flagged === shown.flagged_done) parts.push("all flagged ones done");
  for (const key of ["relabelled", "excluded"]) {
    if (shown[key]) parts.push(`${number(shown[key])} ${key}`);
  }
  if (isWaiting() && shown.earlier) parts.push(`${number(shown.earlier)} skipped`);
  if (!isWaiting() && card()) parts.push(`at ${number(shown.earlier + 1)} of ${number(shown.listed)}`);
  Object.assign($("progress"), { max: max || 1, value });
  say("counts", parts.join(" · "));
  const topic = !isWaiting() ? "reviewed" : place.grid ? "grid" : place.filters.goal;
  say("explanation", EXPLANATIONS[isSpotCheck() ? "spotCheck" : topic]);
  say("advice", shown.advice ?? "");
}

function drawEnd() {
  const { shown } = state;
  const skipped = isWaiting() ? shown.listed : 0;
  let title = isWaiting() ? "Nothing is left to review here" : "No more decisions to show";
  if (skipped) title = "Only what you skipped is left";
  if (shown.result?.length) title = "The spot check is complete";
  $("end-title").textContent = title;
  $("result").replaceChildren(...(shown.result ?? []).map((line) => element("p", {}, line)));
  say("unskip", skipped ? `Show the ${images(skipped)} that you skipped` : "");
}

function drawStage() {
  const cards = onStage();
  const visible = ({ row }) => {
    const missing = "This image cannot be shown. It may have been moved.";
    return isBroken(picture(row)) ? element("p", { className: "missing" }, missing) : picture(row);
  };
  $("tiles").hidden = !showsTiles();
  $("large").hidden = showsTiles();
  button("close").hidden = state.opened === null;
  $("tiles").replaceChildren(...(showsTiles() ? cards.map((each) => tile(each, visible(each))) : []));
  if (showsTiles() || !cards.length) viewer.hide();
  else viewer.show(cards[0].row, visible(cards[0]));
  const count = state.wholeGroup ? cards.length : state.tiles;
  const across = state.wholeGroup ? Math.ceil(Math.sqrt(1.5 * count)) : columns();
  $("tiles").style.setProperty("--columns", across);
  $("tiles").style.setProperty("--rows", Math.ceil(count / across));
}

function describe({ given }, label) {
  if (label === SKIPPED) return { style: "skip", verb: "Skip", name: "Not decided" };
  if (label === EXCLUDED) return { style: "exclude", verb: "Exclude", name: "Left out" };
  const name = state.run.classes[label];
  if (label === given) return { style: "keep", verb: "Keep", name };
  return { style: "change", verb: `${state.run.classes[given] ?? "No label"} →`, name };
}

function decisionText(each, label) {
  if (label === EXCLUDED) return "excluded";
  if (Array.isArray(label)) {
    return label.filter((x) => x % 2).map((x) => state.run.classes[x]).join(", ") || "no finding";
  }
  if (isSpotCheck() || state.run.findings) return state.run.classes[label];
  const { style, verb, name } = describe(each, label);
  return `${style === "keep" ? "kept" : verb} ${name}`;
}

export const savedText = (choices) =>
  choices.length > 1 ? `Saved ${choices.length} decisions.` : `Saved: ${decisionText(...choices[0])}.`;

function tile(each, content) {
  const isSaved = each.decided !== null;
  const unsaved = state.wholeGroup
    ? { style: "skip", verb: "Labelled", name: state.run.classes[each.given] ?? "None" }
    : describe(each, proposal(each));
  const { style, verb, name } = isSaved ? describe(each, each.decided) : unsaved;
  const caption = element("p", {}, element("bdi", {}, verb), element("bdi", {}, name));
  const properties = {
    className: `tile ${style}${isSaved ? " saved" : ""}`,
    ariaCurrent: each === card(),
    title: each.path,
    data: { action: "select", value: each.row },
  };
  return element("div", properties, content, caption);
}

function thumbnail(row, use) {
  const properties = { type: "button", ariaLabel: "Open large", data: { action: "open", value: row } };
  return element("button", properties, image(row, "small", use));
}

const examplesOf = (each, label) =>
  (state.shown.examples[label] ?? []).filter((row) => row !== each.row).slice(0, EXAMPLES);

// The same buttons stay, so that the keyboard keeps its place among them.
function drawThumbnails(parent, rows, use) {
  if (parent.dataset.rows === String(rows) && parent.querySelectorAll("img").length === rows.length) return;
  parent.dataset.rows = rows;
  parent.replaceChildren(...rows.map((row) => thumbnail(row, use)));
}

function drawChoices(each) {
  const { run } = state;
  const isDecided = each.decided !== null;
  $("path").textContent = $("path").title = each.path;
  say("owner", run.sites.length > 1 ? each.site : "");
  say("decided", isDecided ? `Your decision: ${decisionText(each, each.decided)}` : "");
  for (const key of ["given", "suggested"]) {
    const rows = examplesOf(each, each[key]);
    $(key).querySelector(".class-name").textContent = run.classes[each[key]] ?? (run.findings ? "Not assessed" : "None");
    $(key).querySelector("p").textContent = rows.length ? "Sure examples" : "No sure example";
    drawThumbnails($(key).querySelector(".thumbnails"), rows, key);
  }
  $("given").querySelector("h2").textContent = isDecided ? "Label before the review" : "Given label";
  $("suggested").hidden = each.suggested === null;
  $("suggested").querySelector("h2").textContent =
    each.flagged || each.given === null ? "Suggestion" : state.run.findings ? "Otherwise" : "Likeliest other class";
  $("score").hidden = each.score === null || isDecided;
  $("score").querySelector("progress").value = each.score ?? 0;
  $("score-text").textContent = `Score: ${Math.round(100 * each.score)}% likely to be wrong`;
  say("votes", each.votes && `Votes: ${each.votes}`);
  for (const name of ["accept", "pick", "exclude", "skip"]) button(name).disabled = showsAnother();
  button("keep").disabled = showsAnother() || each.given === null;
  const left = unconfirmed().length;
  $("confirm").textContent = left ? `Confirm ${images(left)}` : "Next page";
  drawGroup(each);
}

function drawGroup(each) {
  $("group").hidden = state.place.grid || !each.group.length;
  const rows = $("group").hidden || state.wholeGroup ? [] : each.group.map(({ row }) => row);
  drawThumbnails($("group").querySelector(".thumbnails"), rows, "group");
  Object.assign(button("group"), { ariaPressed: state.wholeGroup, disabled: group().length < 2 });
  const covered = group().length < each.group_size ? `${group().length} of the` : "all";
  const verb = state.wholeGroup ? "Deciding" : "Decide";
  $("group-text").textContent = `${verb} for ${covered} ${images(each.group_size)} of this group`;
}

export function fetchEarly() {
  for (const each of state.shown.ahead) {
    image(each.row, state.place.grid ? "small" : "large");
    if (isSpotCheck() || state.place.grid) continue;
    for (const key of ["given", "suggested"]) {
      for (const row of examplesOf(each, each[key])) image(row, "small", key);
    }
  }
}
