// The findings as markers above a chart of the run's steps.

import { svg } from "../dom.js";
import { gravest, headline, identify, stepOf, symbol, tone } from "../findings.js";
import { count } from "../format.js";
import { hideTooltip, showTooltip } from "../tooltip.js";

export const MARKERS_HEIGHT = 34;
const RADIUS = 9;

export function drawMarkers(plot, findings, visit) {
  for (const group of clusters(findings, plot)) drawMarker(plot, group, visit);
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

function drawMarker(plot, group, visit) {
  const [x, y] = [plot.x(group[0].step), RADIUS + 4];
  const worst = gravest(group);
  const isAlone = group.length === 1;
  const title = isAlone ? headline(worst) : `${count(group.length, "finding")}: click for the next`;
  const rows = group.slice(0, 8).map((each) => [stepOf(each), headline(each)]);
  const what = isAlone ? headline(worst) : count(group.length, "finding");
  const attributes = {
    class: `marker ${tone(worst)}`,
    transform: `translate(${x} ${y})`,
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
    onpointermove: (event) => {
      event.stopPropagation(); // or the chart would show its own values
      showTooltip(event, title, isAlone ? [[rows[0][0], ""]] : rows);
    },
    onpointerleave: hideTooltip,
  };
  const label = isAlone ? symbol(tone(worst)) : group.length > 99 ? "…" : String(group.length);
  plot.line(x, y, x, plot.bottom, `stem ${tone(worst)}`);
  plot.add(
    "g",
    attributes,
    svg("circle", { r: RADIUS + 3, class: "ring" }),
    svg("circle", { r: RADIUS }),
    svg("text", { dy: "0.35em", "text-anchor": "middle" }, label),
  );
}
