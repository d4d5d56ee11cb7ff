// A list that shows its first items, and a button for the rest.

import { html, replace } from "./dom.js";
import { whole } from "./format.js";

const opened = new Set(); // by key, so that new data does not close a list again

export function longList(key, items, most) {
  const list = html("span", {});
  const toggle = () => {
    if (!opened.delete(key)) opened.add(key);
    draw();
    list.querySelector("button").focus({ preventScroll: true });
  };
  const draw = () => {
    const isOpen = opened.has(key);
    const words = isOpen ? "show fewer" : `and ${whole(items.length - most)} more`;
    const button = { class: "more", "aria-expanded": String(isOpen), onclick: toggle };
    const shown = (isOpen ? items : items.slice(0, most)).map((item, at) => [at > 0 && ", ", item]);
    replace(list, shown, items.length > most && [" ", html("button", button, words)]);
  };
  draw();
  return list;
}
