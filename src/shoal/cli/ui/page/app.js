// The list of jobs, and the way from the address to a view.

import { ask, badge, duration, fill, h, number, repeat, report, steps, table } from "./dom.js";
import { showJob } from "./job.js";

function showList(main, signal) {
  document.title = "Shoal";
  const list = h("section", {});
  main.replaceChildren(h("h1", {}, "Jobs"), list);
  repeat(signal, 2, async () => {
    const { jobs, warnings } = await ask("jobs");
    const heads = ["Name", "Status", "Workers", "Step", "Loss", "Samples/s", "Age", "Where"];
    fill(
      list,
      jobs.length ? table(heads, jobs.map(row)) : h("p", {}, "None yet. Start one with shoal submit."),
      warnings.map((text) => h("p", { class: "quiet" }, text)),
    );
  });
}

function row(job) {
  const address = new URLSearchParams({ job: job.name, ...(job.namespace && { namespace: job.namespace }) });
  const minutes = Math.floor((Date.now() / 1000 - job.created_at) / 60);
  return [
    h("a", { href: `#${address}` }, job.name),
    badge(job.status),
    number(job.workers),
    steps(job),
    number(job.loss),
    number(job.samples_per_second),
    minutes < 2 ? "new" : duration(60 * minutes),
    job.namespace ? `namespace ${job.namespace}` : job.node || "–",
  ];
}

let view = new AbortController();

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (address.has("token")) {
    sessionStorage.token = address.get("token");
    address.delete("token");
    history.replaceState(null, "", `#${address}`);
  }
  view.abort();
  view = new AbortController();
  report("action", "");
  const main = document.querySelector("main");
  if (address.has("job")) showJob(main, view.signal, address.get("job"), address.get("namespace") ?? "");
  else showList(main, view.signal);
}

addEventListener("hashchange", route);
route();
