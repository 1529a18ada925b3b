// The list of jobs, from which some can be chosen to compare.

import { ask, isActive, Job, repeat } from "./api.js";
import { badge, button, code, empty, fill, h, table } from "./dom.js";
import { duration, loss, number, steps, whole } from "./format.js";

const COLUMNS = [
  ["", "narrow"], "Name", "Status", ["Step", "number"], ["", "minor narrow"], ["Loss", "number"],
  ["Samples/s", "number minor"], ["Workers", "number minor"], ["Age", "number minor"], ["Where", "minor"],
];

export function showList(main, signal) {
  document.title = "Shoal";
  const chosen = new Set(), list = h("section", { class: "card jobs" });
  const filter = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", oninput: draw });
  const compare = button("Compare", () => (location.hash = new URLSearchParams([...chosen].map((key) => ["compare", key]))), {
    class: "primary", disabled: true, title: "Tick two jobs or more",
  });
  let jobs = [], warnings = [];

  function choose({ target }) {
    if (target.checked) chosen.add(target.value);
    else chosen.delete(target.value);
    compare.disabled = chosen.size < 2;
  }

  function row(status) {
    const job = new Job(status.name, status.namespace);
    const minutes = Math.floor((Date.now() / 1000 - status.created_at) / 60);
    const box = h("input", { type: "checkbox", value: job.key, "aria-label": `Compare ${job.key}`, onchange: choose });
    box.checked = chosen.has(job.key);
    const warning = status.checkpoint_trouble || (status.evictions.length > 0 && "evicted a worker") || (status.non_finite_step !== null && `NaN at step ${whole(status.non_finite_step)}`);
    return [
      box,
      h("a", { href: job.link() }, job.name),
      [badge(status.status), warning && h("span", { class: "warning" }, warning)],
      steps(status),
      status.total_steps && h("progress", { value: status.step, max: status.total_steps }),
      loss(status),
      number(status.samples_per_second),
      isActive(status) ? whole(status.workers) : "–",
      minutes < 2 ? "new" : duration(60 * minutes),
      job.namespace ? `namespace ${job.namespace}` : status.node || "–",
    ];
  }

  function draw() {
    const shown = jobs.filter((status) => status.name.includes(filter.value.trim().toLowerCase()));
    const none = jobs.length ? empty("No job has that in its name.") : empty("None yet. Start one with ", code("shoal submit"), ".");
    fill(list, shown.length ? table(COLUMNS, shown.map(row)) : none, warnings.map((text) => h("p", { class: "quiet" }, text)));
  }

  main.replaceChildren(h("div", { class: "title" }, h("h1", {}, "Jobs"), h("div", { class: "controls" }, filter, compare)), list);
  repeat(signal, 2, async () => {
    ({ jobs, warnings } = await ask("jobs"));
    draw();
  });
}
