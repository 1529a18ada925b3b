// One job's page: its heading, and the tab that is open.

import { isActive, Job, repeat } from "./api.js";
import { Controls } from "./controls.js";
import { badge, button, empty, fill, h } from "./dom.js";
import { filesTab } from "./files.js";
import { duration, loss, number, percent, whole } from "./format.js";
import { logTab } from "./logs.js";
import { metricsTab } from "./metrics.js";
import { overviewTab } from "./overview.js";

// Each returns its `element`, and may have an `update` that takes the job's status.
const TABS = { overview: overviewTab, metrics: metricsTab, log: logTab, files: filesTab };

export class JobPage {
  constructor(main, signal, job) {
    document.title = `${job.name} · Shoal`;
    Object.assign(this, { main, signal, job, tab: null, status: null, closing: new AbortController() });
    [this.heading, this.notices, this.facts, this.tabs, this.body] =
      [h("h1", {}, job.name), h("div"), h("dl", { class: "facts" }), h("nav", { class: "tabs" }), h("div")];
    this.controls = new Controls(job, repeat(signal, 1, () => this.refresh()));
    this.parts = [h("div", { class: "title" }, this.heading, this.controls.element), this.notices, this.facts, this.tabs, this.body];
    main.replaceChildren();
  }

  open(address) {
    this.address = address;
    this.closing.abort();
    this.closing = new AbortController();
    if (!this.status) return;
    const chosen = Object.hasOwn(TABS, address.get("tab")) ? address.get("tab") : "overview";
    fill(this.tabs, Object.keys(TABS).map((tab) =>
      h("a", { href: this.job.link({ tab }), "aria-current": tab === chosen && "page" }, tab[0].toUpperCase() + tab.slice(1))));
    this.tab = TABS[chosen](AbortSignal.any([this.signal, this.closing.signal]), this.job, address);
    this.body.replaceChildren(this.tab.element);
    this.tab.update?.(this.status);
  }

  async refresh() {
    const status = await new Job(this.job.name, this.job.namespace).ask("status").catch((error) => {
      if (!error.isGone) throw error;
    });
    if (this.signal.aborted) return;
    this.job.createdAt ??= status?.created_at;
    if (!status || status.created_at !== this.job.createdAt) return this.showAbsence(status);
    const isNew = !this.status;
    this.status = status;
    fill(this.heading, this.job.name, " ", badge(status.status));
    fill(this.notices, noticesOf(status));
    fill(this.facts, factsOf(status).map(([term, ...value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value))));
    this.controls.update(status);
    if (!isNew) return this.tab.update?.(status);
    this.main.replaceChildren(...this.parts);
    this.open(this.address);
  }

  showAbsence(successor) {
    if (this.status) this.main.replaceChildren();
    this.status = null;
    this.open(this.address);
    const wasSeen = this.job.createdAt !== undefined;
    fill(
      this.main,
      h("div", { class: "title" }, h("h1", {}, this.job.name, " ", wasSeen && badge("DELETED"))),
      h(
        "section",
        { class: "card" },
        empty(wasSeen ? "This job was deleted." : "There is no job of this name.", successor && " A new job has its name."),
        empty(successor ? button("Open the new job", () => location.reload(), { class: "primary" }) : h("a", { href: "#" }, "All jobs")),
      ),
    );
  }
}

function noticesOf({ status, message, traceback, non_finite_step: step, checkpoint_trouble: trouble, evictions }) {
  const notice = (isBad, ...content) => h("div", { class: isBad ? "notice bad" : "notice" }, content);
  return [
    step !== null && notice(true, h("p", {}, `The loss was first NaN or infinite at step ${whole(step)}.`)),
    evictions.length > 0 && notice(true, ...evictions.map((eviction) => h("p", {}, eviction))),
    (message || traceback) && notice(status === "FAILED" || trouble, h("p", {}, message), traceback && h("pre", {}, traceback)),
  ];
}

const factsOf = (status) => [
  ["Step", whole(status.step), status.total_steps && h("small", {}, ` / ${whole(status.total_steps)}`)],
  ["Loss", loss(status)],
  ["Samples/s", number(status.samples_per_second)],
  ["Replicas", isActive(status) ? whole(status.world_size) : "–", isActive(status) && status.shards > 1 && h("small", {}, ` × ${status.shards} shards`)],
  ...(status.autoscale && isActive(status) ? [["Autoscale", h("small", {}, status.autoscale)]] : []),
  ["Goodput", status.goodput === null ? "–" : percent(status.goodput)],
  ["Active for", status.active_seconds ? duration(status.active_seconds) : "–"],
];
