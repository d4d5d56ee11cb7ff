// The panels of one run, and the choice of a finding and of layers among them.

import { recall, remember } from "./address.js";
import { html } from "./dom.js";
import { gravest, identify } from "./findings.js";
import { Panel, card } from "./panel.js";
import { drawClipping } from "./panels/clipping.js";
import { drawDetail } from "./panels/detail.js";
import { drawGradient, findingToChart } from "./panels/gradient.js";
import { drawGradientNorms, drawUpdateSizes } from "./panels/layers.js";
import { drawList, markChosen, scrollToChosen } from "./panels/list.js";
import { drawLoss } from "./panels/loss.js";
import { drawMemory } from "./panels/memory.js";
import { drawProgress } from "./panels/progress.js";
import { drawStatus } from "./panels/status.js";
import { extent } from "./scales.js";

const choice = recalled();
const state = { views: null, shown: null };
const panels = {
  status: new Panel("status", (_, ...data) => drawStatus(...data, reveal)),
  loss: new Panel("loss", (...data) => drawLoss(...data, visit).map(marked)),
  list: new Panel("list", (_, findings) => marked(drawList(findings, choose))),
  detail: new Panel("detail", (_, ...data) => drawDetail(...data)),
  heatMap: new Panel("heat-map", drawGradientNorms),
  clipping: new Panel("clipping", drawClipping),
  updates: new Panel("updates", drawUpdateSizes),
  gradient: new Panel("gradient", drawGradient),
  memory: new Panel("memory", drawMemory),
  progress: new Panel("progress", drawProgress),
};
const earlier = html("input", { type: "checkbox", onchange: toggleEarlier });
const earlierLabel = html("label", { id: "earlier" }, earlier, "Include earlier runs");
const filters = { layers: filterBox(), updates: filterBox() };
const row = (kind, ...parts) => html("div", { class: kind }, parts);

export const cards = {
  loss: card("Loss", null, panels.loss.element),
  norms: card(
    "Gradient norms",
    filters.layers,
    row("norms", panels.heatMap.element, panels.clipping.element),
  ),
  updates: card("Update size over weight size", filters.updates, panels.updates.element),
  gradient: card("Gradient mean", null, panels.gradient.element),
  memory: card("Memory", null, panels.memory.element),
  progress: card("Progress", null, panels.progress.element),
};

export const dashboard = html(
  "main",
  { class: "waiting" },
  panels.status.element,
  cards.loss,
  card("Findings", earlierLabel, row("browser", panels.list.element, panels.detail.element)),
  cards.norms,
  row("norms", cards.updates, cards.progress),
  row("pair", cards.gradient, cards.memory),
);

/** Show `{run, layers, updates}`, as `views.py` makes them, or nothing while they are `null`. */
export function showRun(views) {
  const isNew = !state.views;
  state.views = views;
  show();
  if (views && isNew) scrollToChosen(panels.list.element);
}

/** Take the choice from the address again. */
export function followAddress() {
  Object.assign(choice, recalled());
  show();
  scrollToChosen(panels.list.element);
}

function recalled() {
  return { finding: recall("finding"), filter: recall("filter"), earlier: recall("earlier") };
}

function change(values) {
  Object.assign(choice, values);
  remember(values);
  show();
}

function show() {
  // Never one run's verdict under another's name.
  dashboard.classList.toggle("waiting", !state.views);
  if (!state.views) return;
  const { run: data, layers, updates } = state.views;
  const chosen = data.findings.find((finding) => identify(finding) === choice.finding);
  // A link keeps its finding when the run has been resumed since.
  earlier.checked = Boolean(choice.earlier || chosen?.earlier);
  const findings = data.findings.filter((finding) => earlier.checked || !finding.earlier);
  const shown = (state.shown = chosen ?? gravest(findings));
  earlierLabel.hidden = !data.findings.some((finding) => finding.earlier);
  for (const [view, box] of Object.entries(filters)) {
    box.hidden = !state.views[view];
    if (box.value !== choice.filter) box.value = choice.filter;
  }
  dashboard.classList.toggle("no-findings", !findings.length);

  const own = data.findings.filter((finding) => !finding.earlier);
  const range = stepRange(data, layers ?? updates, own);
  const run = { end: range[1], ratio: data.step_ratio };
  const learning = data.learning?.earlier ? null : data.learning;
  panels.status.show(data, run.end);
  const withEarlier = extent([...range, ...findings.map(({ step }) => step)]);
  panels.loss.show(data.loss, learning, findings, withEarlier);
  panels.list.show(findings);
  panels.detail.show(shown, data.anomaly?.repeats?.[shown?.time]);
  panels.heatMap.show(layers, choice.filter, run);
  panels.clipping.show(data.scalars, run.end);
  panels.updates.show(updates, choice.filter, run);
  panels.gradient.show(findingToChart(data.findings, shown));
  panels.memory.show(data.memory, data.memory?.earlier ? "unknown" : data.verdict.state);
  panels.progress.show(data.pace, data.began, own.filter(({ check }) => check === "progress"));
  marked(dashboard);
}

/** Return the first and the last step of the latest run of which anything is known. */
function stepRange({ global_step, step_ratio, pace, memory }, map, findings) {
  const known = [global_step, pace[0]?.[1], pace.at(-1)?.[1], ...findings.map(({ step }) => step)];
  if (map && !map.earlier) known.push(map.first_step * step_ratio, map.last_step * step_ratio);
  else if (memory && !memory.earlier) known.push(memory.steps[0], memory.steps.at(-1));
  return extent(known).map(Math.round);
}

// Marking in place, rather than drawing again, keeps the list's scroll.
function marked(element) {
  if (element) markChosen(element, state.shown);
  return element;
}

function filterBox() {
  const oninput = (event) => change({ filter: event.target.value });
  const label = "Filter layers";
  return html("input", { type: "search", placeholder: label, "aria-label": label, oninput });
}

function toggleEarlier() {
  const finding = state.shown?.earlier && !earlier.checked ? "" : choice.finding;
  change({ earlier: earlier.checked ? "1" : "", finding });
}

function choose(finding) {
  change({ finding: identify(finding) });
}

/** Choose the gravest of a marker's findings, and from there on the next. */
function visit(group) {
  const at = group.findIndex((finding) => identify(finding) === choice.finding);
  choose(at < 0 ? gravest(group) : group[(at + 1) % group.length]);
  scrollToChosen(panels.list.element);
}

function reveal(finding) {
  choose(finding);
  scrollToChosen(panels.list.element);
  panels.detail.element.scrollIntoView({ block: "nearest" });
}
