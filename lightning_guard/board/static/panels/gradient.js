// The gradient's error and norm against batch size.

import { lineChart, split } from "../chart.js";
import { code, emptyState, html } from "../dom.js";
import { gravest, prose, stepOf } from "../findings.js";
import { toNumber, whole } from "../format.js";
import { takeaway } from "../panel.js";
import { logarithmic, sizes } from "../scales.js";

/** Return the chosen finding if it has measurements, else the most telling one that does. */
export function findingToChart(findings, chosen) {
  const own = findings.filter((finding) => finding.check === "gradient").reverse();
  const measured = own.filter((finding) => measurements(finding).length);
  if (measured.includes(chosen)) return chosen;
  const latest = (candidates) => gravest(candidates.filter((finding) => !finding.earlier));
  return latest(measured) ?? latest(own) ?? measured[0] ?? null;
}

export function drawGradient(width, finding) {
  if (!finding) {
    return emptyState(
      "The gradient has not been checked",
      [code("GradientMeanCheck"), ", which ", code("Guard()"), " includes, compares a batch's"],
      " gradient with the mean of its parts' gradients early in training.",
    );
  }
  const rows = measurements(finding);
  if (!rows.length) return emptyState("No measurements by batch size", prose(finding.summary));

  const points = (column) => rows.map((row) => [row.size, toNumber(row[column])]);
  const [error, tolerance, norm] = ["error", "tolerance", "gradient_norm"].map(points);
  const spread = points("spread").some(([, value]) => value) ? points("spread") : [];
  const axis = (...series) => logarithmic(series.flat().map(([, value]) => value));
  const [left, right] = split(width);
  const shared = {
    height: 230,
    x: sizes(rows.map((row) => row.size)),
    xTitle: "size",
    describe: (size) => `Batch size ${whole(size)}`,
  };
  const charts = [
    lineChart({
      ...shared,
      title: "Error by batch size",
      width: left,
      y: axis(error, spread, tolerance),
      series: [
        { name: "error", kind: "blue", points: error },
        { name: "spread of repeats", kind: "orange", points: spread },
        { name: "tolerance", kind: "red dashed", points: tolerance, dots: false },
      ],
      under: (plot) => shadeAbove(plot, tolerance),
    }),
    lineChart({
      ...shared,
      title: "Norm by batch size",
      width: right,
      y: axis(norm),
      series: [{ name: "gradient norm", kind: "violet", points: norm }],
    }),
  ];
  const sentence = [`At ${stepOf(finding)}: `, prose(finding.summary)];
  return [html("div", { class: "charts" }, charts), takeaway(finding, sentence)];
}

function measurements({ evidence }) {
  return (evidence.table ?? []).filter((row) => row.size > 0).sort((a, b) => a.size - b.size);
}

function shadeAbove(plot, tolerance) {
  const edge = tolerance
    .filter(([, value]) => Number.isFinite(value))
    .map(([size, value]) => [plot.x(size), plot.y(value)]);
  if (!edge.length) return;
  const [left, right] = [[plot.left, edge[0][1]], [plot.right, edge.at(-1)[1]]];
  const corners = [[plot.left, plot.top], left, ...edge, right, [plot.right, plot.top]];
  plot.add("polygon", { points: corners.join(" "), class: "forbidden" });
}
