// The two heat maps: gradient norms, and update size over weight size.

import { code, emptyState } from "../dom.js";
import { drawHeatMap } from "./heat_map.js";

export function drawGradientNorms(width, layers, filter, run) {
  if (!layers) {
    return emptyState(
      "No gradient norms yet",
      [code("AnomalyLocator"), ", which ", code("Guard()"), " includes, records each layer's"],
      " norm during training. The first arrive within seconds.",
    );
  }
  return drawHeatMap(width, layers, filter, run, {
    label: "Gradient norm by layer and step",
    absent: "no gradient",
    zero: "zero",
    neverAny: "with no gradient",
    alwaysZero: "with a gradient of zero",
  });
}

export function drawUpdateSizes(width, updates, filter, run) {
  if (!updates) {
    return emptyState(
      "No update sizes yet",
      [code("UpdateCheck"), ", which ", code("Guard()"), " includes, measures how far an update"],
      " moves each layer's weights.",
    );
  }
  return drawHeatMap(width, updates, filter, run, {
    label: "Update size over weight size, by layer and step",
    absent: "not measured",
    zero: "did not move",
    neverAny: "not measured",
    alwaysZero: "never moved when measured",
  });
}
