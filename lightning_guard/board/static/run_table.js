// Every run of the log directory, with its verdict.

import { html, replace } from "./dom.js";
import { icon, runHeadline } from "./findings.js";
import { count, visible, whole } from "./format.js";
import { Panel } from "./panel.js";

const MOST_OPEN = 100; // for each row the server reads a directory

export class RunTable {
  #summary = html("summary", {});
  #panel;

  /** Without `choose` the names are no buttons, as on the saved page. */
  constructor(choose) {
    this.#panel = new Panel("run-rows", (_, rows, chosen) => drawRows(rows, chosen, choose));
    const attributes = { id: "all-runs", class: "card", hidden: "" };
    this.element = html("details", attributes, this.#summary, this.#panel.element);
  }

  get isOpen() {
    return this.element.open && !this.element.hidden;
  }

  showCount(runs) {
    if (this.element.hidden) this.element.open = runs <= MOST_OPEN;
    this.element.hidden = runs < 2;
    replace(this.#summary, `All ${count(runs, "guarded run")}`);
  }

  show(rows, chosen) {
    this.#panel.show(rows, chosen);
  }
}

function drawRows(rows, chosen, choose) {
  const drawRow = ({ name, global_step, verdict }) => {
    const label = html("strong", {}, visible(name));
    const found = Object.values(verdict.checks).filter(({ outcome }) => outcome === "found");
    const cells = [
      icon(verdict.tone),
      choose ? html("button", { onclick: () => choose(name) }, label) : label,
      visible(runHeadline(verdict)),
      visible(found.flatMap(({ causes }) => causes).join(", ")),
      verdict.state + (global_step == null ? "" : ` at step ${whole(global_step)}`),
    ];
    const attributes = { "aria-current": name === chosen };
    return html("tr", attributes, cells.map((cell) => html("td", {}, cell)));
  };
  return html("table", { "aria-label": "Each run's verdict" }, rows.map(drawRow));
}
