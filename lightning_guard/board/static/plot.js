// A plotting area with axes, on which the line charts, the heat map and the timeline draw.

import { html, svg } from "./dom.js";

const TICK_SPACING = { x: 70, y: 34 };

export class Plot {
  constructor({ width, height, x, y = null, xTitle, label, left = 58, right = 16, top = 8 }) {
    this.left = left;
    this.right = Math.max(width - right, left + 1);
    this.top = top;
    this.bottom = height - 24;
    this.width = this.right - this.left;
    this.height = this.bottom - this.top;
    this.x = (value) => this.left + x.fraction(value) * this.width;
    this.y = (value) => this.bottom - y.fraction(value) * this.height;
    this.element = svg("svg", { width, height, role: "group", "aria-label": label });

    for (const tick of y?.ticks(this.height / TICK_SPACING.y) ?? []) {
      this.line(this.left, this.y(tick), this.right, this.y(tick), "grid");
      this.text(this.left - 8, this.y(tick), y.label(tick), "end");
    }
    this.line(this.left, this.bottom, this.right, this.bottom, "axis");
    for (const tick of x.ticks(Math.max(this.width / TICK_SPACING.x, 2))) {
      const at = this.x(tick);
      const text = x.label(tick);
      this.line(at, this.bottom, at, this.bottom + 4, "axis");
      this.text(Math.min(at, width - 3.5 * text.length), this.bottom + 14, text, "middle");
    }
    if (xTitle) this.text(this.left - 22, this.bottom + 14, xTitle, "end");
  }

  add(tag, attributes, ...children) {
    return this.element.appendChild(svg(tag, attributes, ...children));
  }

  line(x1, y1, x2, y2, kind) {
    return this.add("line", { x1, y1, x2, y2, class: kind });
  }

  text(x, y, text, anchor, kind = "label") {
    return this.add("text", { x, y, dy: "0.35em", "text-anchor": anchor, class: kind }, text);
  }

  /** Return a pointer event's position in the plot's own coordinates. */
  locate({ clientX, clientY }) {
    const box = this.element.getBoundingClientRect();
    return [clientX - box.left, clientY - box.top];
  }
}

export function figure(title, legend, ...content) {
  const caption = html("figcaption", {}, title && html("h3", {}, title), legend);
  return html("figure", {}, caption, content);
}

export function legendEntry(kind, name) {
  return html("span", { class: "key" }, html("i", { class: kind }), name);
}
