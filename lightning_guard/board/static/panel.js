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
    const refocus = focusKeeper(this.element);
    try {
      replace(this.element, this.#draw(this.#width, ...this.#data));
    } catch (error) {
      console.error(error);
      replace(this.element, emptyState("This panel could not be drawn", String(error)));
    }
    refocus();
  }
}

/** Return a function that hands the focus to the control that has replaced the focused one. */
function focusKeeper(box) {
  const controls = () => [...box.querySelectorAll("button, [tabindex]")];
  const names = (control) =>
    control.dataset.findings?.split("\n") ?? [control.querySelector("strong")?.textContent];
  const position = controls().indexOf(document.activeElement);
  if (position < 0) return () => {};
  const [name] = names(document.activeElement);
  return () => {
    const heir = name && controls().find((control) => names(control).includes(name));
    (heir || controls()[position])?.focus({ preventScroll: true });
  };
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
