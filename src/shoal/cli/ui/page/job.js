// One job's page.

import { ask, badge, clock, duration, fill, h, isActive, number, repeat, report, steps, table } from "./dom.js";
import { logPanel } from "./logs.js";
import { bySize, Timeline } from "./plots.js";

const SHOWN_EVENTS = 100;

export function showJob(main, signal, name, namespace) {
  document.title = `${name} · Shoal`;
  const call = (part, query = {}, method) =>
    ask(`jobs/${encodeURIComponent(name)}/${part}`, { namespace, ...query }, method);
  const [state, message, facts, sizes, instances, events] = ["span", "div", "dl", "div", "div", "div"].map((tag) => h(tag));
  const timeline = new Timeline(signal);
  const controls = new Controls(name, call);
  const section = (title, ...content) => h("section", { "aria-label": title }, h("h2", {}, title), content);
  main.replaceChildren(
    h("div", { class: "title" }, h("h1", {}, name, " ", state), controls.element),
    message,
    facts,
    section("Progress", timeline.element),
    h("div", { class: "pair" }, section("Samples/s by replicas", sizes), section("Instances", instances)),
    section("Events", events),
    section("Log", logPanel(signal, (query) => call("logs", query))),
  );
  repeat(signal, 1, async () => {
    const job = await call("status");
    controls.update(job);
    fill(state, badge(job.status));
    fill(message, job.message && h("p", {}, job.message), job.traceback && h("pre", {}, job.traceback));
    fill(facts, factsOf(job).map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value))));
    fill(sizes, bySize(job.samples_per_second_by_size, isActive(job) ? job.world_size : 0));
    const rows = job.instances.map((i) => [i.name.replace(`${name}-`, ""), badge(i.status), i.node, i.note]);
    fill(instances, table(["Name", "Status", "Node", "Note"], rows));
  });
  repeat(signal, 2, async () => {
    const history = await call("history");
    timeline.show(history);
    const latest = history.events.slice(-SHOWN_EVENTS).reverse();
    const withDay = latest.some((event) => Date.now() / 1000 - event.time > 86400);
    fill(events, table(["Time", "Event"], latest.map((event) => [clock(event.time, withDay), event.message])));
  });
}

const factsOf = (job) => [
  ["Step", steps(job)],
  ["Loss", number(job.loss)],
  ["Samples/s", number(job.samples_per_second)],
  ["Replicas", isActive(job) ? number(job.world_size) : "–"],
  ["Goodput", job.goodput === null ? "–" : `${Math.round(100 * job.goodput)}%`],
  ["Active for", job.active_seconds ? duration(job.active_seconds) : "–"],
];

class Controls {
  constructor(name, call) {
    this.busy = new Set();
    this.size = h("input", { type: "number", min: 1, required: "", "aria-label": "Workers" });
    const actions = {
      Scale: () => call("scale", { workers: this.size.value }, "POST"),
      Suspend: () => call("suspend", {}, "POST"),
      Resume: () => call("resume", {}, "POST"),
      Download: async () => location.assign(`downloads/${(await call("download", {}, "POST")).ticket}`),
      Delete: async () => {
        if (!confirm(`Delete ${name}? Its output goes with it, unless that has a folder of your own.`)) return;
        await call("delete", {}, "POST");
        location.hash = "";
      },
    };
    this.buttons = Object.keys(actions).map((label) =>
      h("button", { type: label === "Scale" ? "submit" : "button", disabled: "" }, label));
    const run = (label) => this.run(label, actions[label]);
    this.buttons.slice(1).forEach((button) => button.addEventListener("click", () => run(button.textContent)));
    const onsubmit = (event) => {
      event.preventDefault();
      run("Scale");
    };
    this.element = h("form", { class: "controls", onsubmit }, this.size, this.buttons);
  }

  async run(label, action) {
    this.busy.add(label);
    this.update(this.job);
    report("action", "");
    await action().catch((error) => report("action", error.message));
    this.busy.delete(label);
  }

  update(job) {
    // What the user has typed stays until the job's own size changes.
    if (job.workers !== this.job?.workers && document.activeElement !== this.size) this.size.value = job.workers;
    this.job = job;
    const possible = { Scale: isActive(job), Suspend: isActive(job), Resume: ["SUSPENDED", "FAILED"].includes(job.status) };
    for (const button of this.buttons) {
      button.disabled = possible[button.textContent] === false || this.busy.has(button.textContent);
    }
    this.size.disabled = !possible.Scale;
  }
}
