// The saved page: shows the views that `page.py` has put into it.

import { onNavigation } from "./address.js";
import { cards, dashboard, followAddress, showRun } from "./dashboard.js";
import { code, html } from "./dom.js";
import { visible } from "./format.js";
import { takeaway } from "./panel.js";
import { RunTable } from "./run_table.js";
import { followTheme } from "./theme.js";
import { tooltip } from "./tooltip.js";

const data = JSON.parse(document.querySelector("#data").text);
const { directory, has_events, skipped, views, runs } = data;
const table = new RunTable();

// No more data will come, so a card without any has nothing to wait for.
cards.norms.hidden = !views.layers && !Object.keys(views.run.scalars.series).length;
cards.loss.hidden = !has_events;
cards.progress.hidden = views.run.pace.length < 2;
cards.updates.hidden = !views.updates;
cards.gradient.hidden = !views.run.findings.some((finding) => finding.check === "gradient");
cards.memory.hidden = !views.run.memory;
if (!has_events) {
  const reason = "This directory has no event files, which hold the charts over time. A ";
  dashboard.append(takeaway(null, reason, code("TensorBoardLogger"), " writes them."));
}

followTheme();
document.body.append(
  html("p", { id: "problem", hidden: !skipped.length && "" }, visible(skipped.join(" "))),
  table.element,
  html("div", { class: "run" }, "Run", html("span", { id: "run-name" }, visible(directory))),
  dashboard,
  tooltip,
);
table.showCount(runs.length);
table.show(runs, runs.find(({ name }) => name.endsWith(directory))?.name);
showRun(views);
onNavigation(followAddress);
