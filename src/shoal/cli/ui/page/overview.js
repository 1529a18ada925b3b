// How a job is doing: its progress over time, where its steps go, its instances and its events.

import { isActive, repeat } from "./api.js";
import { badge, card, empty, fill, h, table } from "./dom.js";
import { clock, number } from "./format.js";
import { SIGNS } from "./marks.js";
import { stepTimes } from "./step-times.js";
import { Timeline } from "./timeline.js";

const SHOWN_EVENTS = 100;

export function overviewTab(signal, job) {
  const timeline = new Timeline(signal), [times, sizes, instances, events] = [h("div"), h("div"), h("div"), h("div")];
  repeat(signal, 2, async () => {
    const history = await job.ask("history");
    timeline.show(history);
    fill(events, eventTable(history.events.slice(-SHOWN_EVENTS).reverse()));
  });
  return {
    element: h(
      "div",
      {},
      card("Progress", timeline.element),
      card("Where a step's time goes", times),
      h("div", { class: "pair" }, card("Samples/s by replicas", sizes), card("Instances", instances)),
      card("Events", events),
    ),
    update(status) {
      fill(times, stepTimes(status));
      fill(sizes, bySize(status.samples_per_second_by_size, isActive(status) ? status.world_size : 0));
      const rows = status.instances.map((i) => [i.name.replace(`${job.name}-`, ""), badge(i.status), i.node, i.note]);
      fill(instances, rows.length ? table(["Name", "Status", "Node", ["Note", "prose"]], rows) : empty("None has started."));
    },
  };
}

function eventTable(events) {
  const withDay = events.some((event) => Date.now() / 1000 - event.time > 86400);
  const rows = events.map(({ time, change, message }) => [clock(time, withDay), change && h("span", { class: change }, SIGNS[change]), message]);
  return rows.length ? table([["Time", "narrow quiet"], ["", "narrow"], ["Event", "prose"]], rows) : empty("Nothing has happened yet.");
}

function bySize(rates, current) {
  const best = Math.max(...Object.values(rates));
  const rows = Object.entries(rates).map(([size, rate]) =>
    h(
      "div",
      { class: Number(size) === current ? "bar current" : "bar" },
      h("span", {}, size),
      h("progress", { value: rate, max: best }),
      h("span", {}, number(rate)),
    ));
  return rows.length ? rows : empty("A size is measured after a few seconds.");
}
