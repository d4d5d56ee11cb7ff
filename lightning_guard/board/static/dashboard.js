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
import { drawMemory } from "./panels/memory.js";
import { drawStatus } from "./panels/status.js";
import { drawTimeline, stepRange } from "./panels/timeline.js";

const choice = recalled();
const state = { views: null, shown: null };
const panels = {
  status: new Panel("status", (_, ...data) => drawStatus(...data, reveal)),
  timeline: new Panel("timeline", (...data) => marked(drawTimeline(...data, visit))),
  list: new Panel("list", (_, findings) => marked(drawList(findings, choose))),
  detail: new Panel("detail", (_, ...data) => drawDetail(...data)),
  heatMap: new Panel("heat-map", drawGradientNorms),
  clipping: new Panel("clipping", drawClipping),
  updates: new Panel("updates", drawUpdateSizes),
  gradient: new Panel("gradient", drawGradient),
  memory: new Panel("memory", drawMemory),
};
const earlier = html("input", { type: "checkbox", onchange: toggleEarlier });
const earlierLabel = html("label", { id: "earlier" }, earlier, "Include earlier runs");
const filters = { layers: filterBox(), updates: filterBox() };
const row = (kind, ...parts) => html("div", { class: kind }, parts);

export const cards = {
  norms: card(
    "Gradient norms",
    filters.layers,
    row("norms", panels.heatMap.element, panels.clipping.element),
  ),
  updates: card("Update size over weight size", filters.updates, panels.updates.element),
  gradient: card("Gradient mean", null, panels.gradient.element),
  memory: card("Memory", null, panels.memory.element),
};

export const dashboard = html(
  "main",
  { class: "waiting" },
  panels.status.element,
  card(
    "Findings",
    earlierLabel,
    panels.timeline.element,
    row("browser", panels.list.element, panels.detail.element),
  ),
  cards.norms,
  cards.updates,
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

  panels.status.show(data, layers && { earlier: layers.earlier, last_step: layers.last_step });
  panels.timeline.show(findings, stepRange(findings, data, layers ?? updates));
  panels.list.show(findings);
  panels.detail.show(shown, data.anomaly?.repeats?.[shown?.time]);
  panels.heatMap.show(layers, choice.filter);
  panels.clipping.show(data.scalars);
  panels.updates.show(updates, choice.filter);
  panels.gradient.show(findingToChart(data.findings, shown));
  panels.memory.show(data.memory);
  marked(dashboard);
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
