// Findings along the run's steps, in one lane for each check.

import { svg } from "../dom.js";
import { CHECKS, gravest, headline, identify, symbol, tone } from "../findings.js";
import { count, whole } from "../format.js";
import { Plot } from "../plot.js";
import { extent, steps } from "../scales.js";
import { hideTooltip, showTooltip } from "../tooltip.js";

const LANE_HEIGHT = 26;
const RADIUS = 9;

/** Return the first and the last step of which anything is known. */
export function stepRange(findings, { scalars, memory }, layers) {
  const known = findings.map((finding) => finding.step);
  if (layers && !layers.earlier) known.push(layers.first_step, layers.last_step);
  else if (memory && !memory.earlier) known.push(memory.steps[0], memory.steps.at(-1));
  if (!scalars.earlier) known.push(scalars.series.gradient_norm_max?.at(-1)?.[0]);
  return extent(known);
}

export function drawTimeline(width, findings, range, visit) {
  if (!findings.length) return null;
  const lanes = Object.entries(CHECKS).map(([check, { title }]) => [check, title]);
  const height = lanes.length * LANE_HEIGHT + 32;
  const options = { width, height, left: 116, xTitle: "step", label: "Timeline of findings" };
  const plot = new Plot({ ...options, x: steps(...range) });
  lanes.forEach(([check, name], lane) => {
    const y = plot.top + (lane + 0.4) * LANE_HEIGHT;
    plot.line(plot.left, y, plot.right, y, "lane");
    plot.text(plot.left - 22, y, name, "end", "name");
    const own = findings.filter((finding) => finding.check === check);
    for (const group of clusters(own, plot)) drawMarker(plot, y, group, visit);
  });
  return plot.element;
}

/** Group findings whose markers would cover each other. */
function clusters(findings, plot) {
  const groups = [];
  for (const finding of [...findings].sort((a, b) => a.step - b.step)) {
    const group = groups.at(-1);
    if (group && plot.x(finding.step) - plot.x(group[0].step) < 2.6 * RADIUS) group.push(finding);
    else groups.push([finding]);
  }
  return groups;
}

function drawMarker(plot, y, group, visit) {
  const worst = gravest(group);
  const isAlone = group.length === 1;
  const title = isAlone ? headline(worst) : `${count(group.length, "finding")}: click for the next`;
  const rows = group.slice(0, 8).map((each) => [`step ${whole(each.step)}`, headline(each)]);
  const what = isAlone ? headline(worst) : count(group.length, "finding");
  const attributes = {
    class: `marker ${tone(worst)}`,
    transform: `translate(${plot.x(group[0].step)} ${y})`,
    "data-findings": group.map(identify).join("\n"),
    role: "button",
    tabindex: 0,
    "aria-label": `${what}, ${rows[0][0]}`,
    onclick: () => visit(group),
    onkeydown: (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault(); // the space bar would scroll
      visit(group);
    },
    onpointermove: (event) => showTooltip(event, title, isAlone ? [[rows[0][0], ""]] : rows),
    onpointerleave: hideTooltip,
  };
  const label = isAlone ? symbol(tone(worst)) : group.length > 99 ? "…" : String(group.length);
  plot.add(
    "g",
    attributes,
    svg("circle", { r: RADIUS + 3, class: "ring" }),
    svg("circle", { r: RADIUS }),
    svg("text", { dy: "0.35em", "text-anchor": "middle" }, label),
  );
}
