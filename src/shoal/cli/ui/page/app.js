// The way from the address to a view.

import { Job, report } from "./api.js";
import { showComparison } from "./compare.js";
import { JobPage } from "./job.js";
import { showList } from "./list.js";

const main = document.querySelector("main");
let view = new AbortController(), jobPage = null;

function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  const hasNewToken = address.has("token");
  if (hasNewToken) {
    localStorage.token = address.get("token"); // For other tabs too.
    address.delete("token");
    history.replaceState(null, "", `#${address}`);
  }
  report("action", "");
  const job = address.has("job") && new Job(address.get("job"), address.get("namespace"));
  if (hasNewToken || !job || job.key !== jobPage?.job.key) {
    view.abort();
    view = new AbortController();
    jobPage = job ? new JobPage(main, view.signal, job) : null;
  }
  if (jobPage) jobPage.open(address);
  else if (address.has("compare")) showComparison(main, view.signal, address.getAll("compare").map(Job.fromKey));
  else showList(main, view.signal);
}

addEventListener("hashchange", route);
route();
