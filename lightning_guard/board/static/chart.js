// Line charts. A series is `{name, kind, points}`, with `[x, y]` points and CSS classes as `kind`.

import { html } from "./dom.js";
import { precise } from "./format.js";
import { Plot, figure, legendEntry } from "./plot.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const MOST_DOTS = 16;
const MOST_TOOLTIP_ROWS = 14;

/**
 * Options beyond `Plot`'s: `describe(x)` titles the tooltip and `format(y)` fills it;
 * `under(plot)` and `over(plot)` draw more; `keys` are further legend entries.
 */
export function lineChart({ title, series, describe, format = precise, under, over, ...options }) {
  const plot = new Plot({ label: title, ...options });
  const drawn = series
    .map((line) => ({ ...line, points: line.points.filter(([, y]) => y !== null) }))
    .filter(({ points }) => points.length);
  under?.(plot);
  drawn.forEach((line) => drawSeries(plot, line));
  over?.(plot);
  if (drawn.length) followPointer(plot, drawn, describe, format);

  const keys = drawn.filter((line) => !line.minor).map((line) => legendEntry(line.kind, line.name));
  const isBroken = drawn.some(({ points }) => points.some(([, y]) => !Number.isFinite(y)));
  if (isBroken) keys.push(legendEntry("cross", "NaN or inf"));
  return figure(title, html("span", { class: "legend" }, keys, options.keys), plot.element);
}

/** Return the width of each of two charts that share a row, or stack where that is too narrow. */
export function split(width, share = 0.5) {
  const room = width - 21; // the gap, and a pixel for a width that was rounded up
  return width < 600 ? [width, width] : [share, 1 - share].map((part) => Math.floor(room * part));
}

function drawSeries(plot, { name, kind, points, dots = points.length <= MOST_DOTS }) {
  const path = [];
  const crosses = new Set();
  points.forEach(([x, y], index) => {
    if (!Number.isFinite(y)) return crosses.add(Math.round(plot.x(x)));
    const continues = index > 0 && Number.isFinite(points[index - 1][1]);
    // `h0` leaves a dot where a point has no neighbour.
    path.push(`${continues ? "L" : "M"}${plot.x(x).toFixed(1)} ${plot.y(y).toFixed(1)}h0`);
    if (dots) plot.add("circle", { cx: plot.x(x), cy: plot.y(y), r: 3, class: `dot ${kind}` });
  });
  plot.add("path", { d: path.join(""), class: `series ${kind}`, "data-series": name });
  for (const at of crosses) {
    plot.add("path", { d: `M${at - 4} ${plot.top - 4}l8 8m0 -8l-8 8`, class: "series cross" });
  }
}

function followPointer(plot, series, describe, format) {
  const cursor = plot.line(0, plot.top, 0, plot.bottom, "cursor");
  const positions = [...new Set(series.flatMap(({ points }) => points.map(([x]) => x)))];
  plot.element.addEventListener("pointermove", (event) => {
    const [pointer] = plot.locate(event);
    const distance = (x) => Math.abs(plot.x(x) - pointer);
    const nearest = positions.reduce((best, x) => (distance(x) < distance(best) ? x : best));
    cursor.setAttribute("transform", `translate(${plot.x(nearest)})`);
    const rows = series.flatMap(({ name, kind, points }) => {
      const point = points.findLast(([x]) => x === nearest);
      return point ? [[legendEntry(kind, name), format(point[1])]] : [];
    });
    showTooltip(event, describe(nearest), rows.slice(0, MOST_TOOLTIP_ROWS));
  });
  plot.element.addEventListener("pointerleave", hideTooltip);
}
