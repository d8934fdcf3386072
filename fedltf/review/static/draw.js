// Put the state on the page. Names only ever go in as text nodes.

import { EXCLUDED, image } from "./api.js";

export const SKIPPED = "skipped";

const EXAMPLES = 4;
const EXPLANATIONS = {
  labels:
    "The likeliest errors come first, which corrects the most labels; the other goal improves " +
    "the model faster.",
  model:
    "The images that the model is least sure of come first, since it learns little from errors " +
    "that it already sees through.",
  reviewed: "Your decisions, newest first. Decide again to change one.",
  spotCheck:
    "These held-out images are drawn at random. Their labels, names and predictions are hidden, " +
    "so that your answers measure the model fairly.",
};

export const $ = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text; // Or a screen reader would repeat it.
  $(id).hidden = !text;
}

const number = (count) => count.toLocaleString("en");
export const images = (count) => `${number(count)} ${count === 1 ? "image" : "images"}`;

export function drawRun(run) {
  const spotCheck = run.kind === "spot_check";
  document.body.classList.toggle("spot-check", spotCheck);
  $("title").textContent = spotCheck ? "Spot check" : "Review labels";
  $("name").textContent = run.name;
  document.title = `${$("title").textContent}: ${run.name}`;
  $("goal").value = run.goal;
  $("site").append(...run.sites.map((name, n) => new Option(name, n)));
  $("site").parentElement.hidden = run.sites.length < 2;
  $("class").append(...run.classes.map((name, n) => new Option(name, n)));
  $("next-step").textContent = run.next_step;
  $("command").textContent = run.command;
}

export function drawProgress(run, view, shown) {
  const spotCheck = run.kind === "spot_check";
  const byFlags = !spotCheck && view.goal === "labels" && shown.flagged_done < shown.flagged;
  const [value, max] = byFlags ? [shown.flagged_done, shown.flagged] : [shown.done, shown.total];
  const parts = [`${number(value)} of ${number(max)} ${spotCheck ? "answered" : "reviewed"}`];
  if (byFlags) parts[0] = `${number(value)} of ${number(max)} flagged images reviewed`;
  else if (shown.flagged && shown.flagged === shown.flagged_done) parts.push("all flagged ones done");
  for (const key of ["relabelled", "excluded", "skipped"]) {
    if (shown[key] && !(key === "skipped" && view.reviewed)) parts.push(`${number(shown[key])} ${key}`);
  }
  Object.assign($("progress"), { max: max || 1, value });
  say("counts", parts.join(" · "));
  say("explanation", EXPLANATIONS[spotCheck ? "spotCheck" : view.reviewed ? "reviewed" : view.goal]);
  say("advice", shown.advice ?? "");
}

export function drawEnd(view, shown) {
  const skipped = view.reviewed ? 0 : shown.skipped;
  let title = view.reviewed ? "No more decisions to show" : "Nothing is left to review here";
  if (skipped) title = "Only what you skipped is left";
  if (shown.result?.length) title = "The spot check is complete";
  $("end-title").textContent = title;
  $("result").replaceChildren(...(shown.result ?? []).map((line) => element("p", {}, line)));
  say("unskip", skipped ? `Show the ${images(skipped)} that you skipped` : "");
}

export const missing = () =>
  element("p", { className: "missing" }, "This image cannot be shown. It may have been moved.");

export function describe(run, card, label) {
  if (label === SKIPPED) return { style: "skip", verb: "Skip", name: "Not decided" };
  if (label === EXCLUDED) return { style: "exclude", verb: "Exclude", name: "Left out" };
  const name = run.classes[label];
  if (label === card.given) return { style: "keep", verb: "Keep", name };
  const verb = card.given === null ? "No label" : run.classes[card.given];
  return { style: "change", verb: `${verb} →`, name };
}

export function tile(run, card, picture, label, isCurrent) {
  const { style, verb, name } = describe(run, card, label);
  const caption = element("p", {}, element("bdi", {}, verb), element("bdi", {}, name));
  const properties = { className: `tile ${style}`, ariaCurrent: isCurrent, title: card.path };
  return element("div", properties, picture, caption);
}

export function examplesOf(shown, card, label) {
  const rows = (shown.examples[label] ?? []).filter((row) => row !== card.row);
  return rows.slice(0, EXAMPLES).map((row) => image(row, "small", "example"));
}

export function drawChoices(run, shown, card) {
  const labelled = card.given !== null;
  $("path").textContent = $("path").title = card.path;
  say("owner", run.sites.length > 1 ? card.site : "");
  for (const key of ["given", "suggested"]) {
    const examples = examplesOf(shown, card, card[key]);
    const caption = examples.length ? "Sure examples of this class" : "No sure example";
    $(key).querySelector(".class-name").textContent = run.classes[card[key]] ?? "None";
    $(key).querySelector(".examples").replaceChildren(element("p", {}, caption), ...examples);
  }
  $("given").querySelector("button").disabled = !labelled;
  $("suggested").querySelector("h2").textContent =
    card.flagged || !labelled ? "Suggestion" : "Likeliest other class";
  $("score").hidden = !labelled;
  $("score").querySelector("progress").value = card.score;
  $("score-text").textContent = `Score: ${Math.round(100 * card.score)}% likely to be wrong`;
  say("votes", card.votes && `Votes: ${card.votes}`);
  const decision = card.decided === EXCLUDED ? "exclude it" : run.classes[card.decided];
  say("decided", card.decided === null ? "" : `Your decision: ${decision}`);
}
