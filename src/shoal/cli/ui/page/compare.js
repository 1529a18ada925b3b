// Several jobs on the same plots.

import { repeat } from "./api.js";
import { badge, fill, h, table } from "./dom.js";
import { duration, loss, percent, steps } from "./format.js";
import { COLOURS, Metrics } from "./metrics.js";

const COLUMNS = ["Job", "Status", ["Step", "number"], ["Loss", "number minor"], ["Goodput", "number minor"], ["Active for", "number minor"]];

export function showComparison(main, signal, jobs) {
  document.title = "Compare · Shoal";
  const legend = h("section", { class: "card jobs", "aria-label": "Jobs" });
  main.replaceChildren(h("div", { class: "title" }, h("h1", {}, "Compare")), legend, new Metrics(signal, jobs).element);
  repeat(signal, 2, async () => fill(legend, table(COLUMNS, await Promise.all(jobs.map(row)))));
}

async function row(job, index) {
  const name = [h("i", { class: `swatch series-${index % COLOURS}` }), h("a", { href: job.link() }, job.key)];
  try {
    const status = await job.ask("status");
    const goodput = status.goodput === null ? "–" : percent(status.goodput);
    return [name, badge(status.status), steps(status), loss(status), goodput, duration(status.active_seconds)];
  } catch (error) {
    return [name, badge(error.isGone ? "DELETED" : "UNKNOWN"), "–", "–", "–", "–"];
  }
}
