// A box that draws its data again when the data or its own width changes, and only then.

import { emptyState, html, replace } from "./dom.js";

export class Panel {
  #draw;
  #data;
  #width = 0;

  /** `draw(width, ...data)` returns the box's children. */
  constructor(name, draw) {
    this.element = html("div", { id: name, class: "panel" });
    this.#draw = draw;
    // A frame later, because drawing changes the height that the observer watches too.
    const resized = () => this.element.clientWidth !== this.#width && this.redraw();
    new ResizeObserver(() => requestAnimationFrame(resized)).observe(this.element);
  }

  show(...data) {
    if (this.#data?.every((old, index) => isSame(old, data[index]))) return;
    this.#data = data;
    this.redraw();
  }

  redraw() {
    this.#width = this.element.clientWidth;
    if (!this.#data || !this.#width) return;
    try {
      replace(this.element, this.#draw(this.#width, ...this.#data));
    } catch (error) {
      console.error(error);
      replace(this.element, emptyState("This panel could not be drawn", String(error)));
    }
  }
}

export function card(title, control, ...content) {
  const header = html("header", {}, html("h2", {}, title), control);
  return html("section", { class: "card" }, header, html("div", { class: "content" }, content));
}

/** The sentence under a chart that says what to see in it. */
export function takeaway(record, ...sentence) {
  return html("p", { class: "takeaway" }, record?.earlier && earlierBadge(), sentence);
}

export function earlierBadge() {
  const title = "An earlier run wrote this to the same directory";
  return html("span", { class: "badge", title }, "earlier run");
}

function isSame(old, current) {
  return old === current || JSON.stringify(old) === JSON.stringify(current);
}
