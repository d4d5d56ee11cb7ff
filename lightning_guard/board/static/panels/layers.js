// The two heat maps: gradient norms, and update size over weight size.

import { code, emptyState } from "../dom.js";
import { count, visible, whole } from "../format.js";
import { NO_GRADIENT } from "../heat_grid.js";
import { drawHeatMap } from "./heat_map.js";

const MOST_NAMED = 6;

export function drawGradientNorms(width, layers, filter) {
  if (!layers) {
    return emptyState(
      "No gradient norms yet",
      [code("AnomalyLocator"), ", which ", code("Guard()"), " includes, records each layer's"],
      " norm during training. The first arrive within seconds.",
    );
  }
  const words = { label: "Gradient norm by layer and step", absent: "no gradient", zero: "zero" };
  return drawHeatMap(width, layers, filter, words);
}

export function drawUpdateSizes(width, updates, filter) {
  if (!updates) {
    return emptyState(
      "No update sizes yet",
      [code("UpdateCheck"), ", which ", code("Guard()"), " includes, measures how far an update"],
      " moves each layer's weights.",
    );
  }
  return drawHeatMap(width, updates, filter, {
    label: "Update size over weight size, by layer and step",
    absent: "not measured",
    zero: "did not move",
    remark: (grid, rows) => neverMoved(updates.names, grid, rows),
  });
}

/** Read the rows themselves: on the screen, one that moved hides a neighbour that did not. */
function neverMoved(names, grid, rows) {
  const measured = (row) =>
    Array.from({ length: grid.columns }, (_, column) => grid.at(column, row)).filter(
      (value) => value !== NO_GRADIENT,
    );
  const still = rows.filter((row) => {
    const values = measured(row);
    return values.length > 0 && values.every((value) => value === 0);
  });
  if (!still.length) return null;
  const named = still
    .slice(0, MOST_NAMED)
    .map((row, index) => [index > 0 && ", ", code(visible(names[row]))]);
  const more = still.length > MOST_NAMED && ` and ${whole(still.length - MOST_NAMED)} more`;
  return [`${count(still.length, "layer")} never moved when measured: `, named, more, ". "];
}
