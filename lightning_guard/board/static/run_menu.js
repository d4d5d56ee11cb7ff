// The menu of runs. A closed `select` cuts a long name off, so it lies unseen over the full name.

import { html, replace } from "./dom.js";
import { visible } from "./format.js";

export class RunMenu {
  #name = html("span", { id: "run-name", "aria-hidden": "true" });
  #select = html("select", { id: "runs", "aria-label": "Run" });
  #listed = "";

  constructor(onChoice) {
    this.#select.addEventListener("change", () => onChoice(this.#select.value));
    const menu = html("span", { class: "menu" }, this.#name, this.#select);
    this.element = html("div", { class: "run", hidden: "" }, "Run", menu);
  }

  show(chosen, guarded, unguarded) {
    const missing = chosen && ![...guarded, ...unguarded].includes(chosen) ? [chosen] : [];
    const listed = JSON.stringify([guarded, unguarded, missing]);
    if (listed !== this.#listed) {
      const others = [group("Not guarded", unguarded), group("Not found", missing)];
      replace(this.#select, guarded.map(option), others);
      this.#listed = listed;
    }
    if (this.#select.value !== chosen) this.#select.value = chosen;
    replace(this.#name, visible(chosen));
    this.element.hidden = !chosen;
  }
}

function option(name) {
  return html("option", { value: name }, visible(name));
}

function group(label, names) {
  return names.length > 0 && html("optgroup", { label }, names.map(option));
}
