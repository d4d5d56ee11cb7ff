// The one tooltip that all charts share.

import { html, replace } from "./dom.js";

const GAP = 14;
export const tooltip = html("div", { id: "tooltip", role: "tooltip", hidden: "" });

/** Show a title and `[label, value]` rows beside the pointer. */
export function showTooltip({ clientX, clientY }, title, rows) {
  const lines = rows.map(([label, value]) => [html("dt", {}, label), html("dd", {}, value)]);
  replace(tooltip, html("strong", {}, title), html("dl", {}, lines));
  tooltip.hidden = false;
  const place = (at, size, room) =>
    Math.max(0, at + GAP + size > room ? at - GAP - size : at + GAP);
  const { clientWidth, clientHeight } = document.documentElement;
  tooltip.style.left = `${place(clientX, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${place(clientY, tooltip.offsetHeight, clientHeight)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}
