// Where each replica's step goes, and what stands out in that.

import { empty, h, table } from "./dom.js";
import { duration, number, percent } from "./format.js";

const PHASES = { load: "Loading", compute: "Compute", wait: "Waiting", exchange: "Exchange", update: "Update", other: "Between steps" };
const SLOW = 1.5, NOTABLE_SHARE = 0.1, LARGE_SHARE = 0.3;
const ADVICE = { load: "More loader processes, with num_workers, may help.", exchange: "A larger global batch would exchange less often." };

const sum = (values) => values.reduce((a, b) => a + b, 0);
const total = (time) => sum(Object.keys(PHASES).map((phase) => time[phase]));
const pace = (time) => (time.load + time.compute) / time.micro_batches;

export function stepTimes({ step_times: times, shards }) {
  if (!times.length) return empty("This is measured after a few steps of Shoal's loop.");
  const longest = Math.max(...times.map(total)), slow = stragglers(times);
  const columns = [["Replica", "narrow"], ["", "wide"], ["Step", "number"], ["Micro-batches", "number minor"], ["Each", "number minor"]];
  const rows = times.map((time) => [
    [h("span", { class: slow.has(time) && "slow" }, time.replica), shards > 1 && processesOf(time.replica, shards)],
    h("div", { class: "stack" }, Object.keys(PHASES).map((phase) => segment(phase, time[phase], longest))),
    duration(total(time)),
    number(time.micro_batches, 2),
    time.micro_batches ? duration(pace(time)) : "–",
  ]);
  return [
    h("div", {}, findings(times, slow).map((text) => h("p", { class: "finding" }, text))),
    table(columns, rows),
    h("div", { class: "legend" }, Object.entries(PHASES).map(([phase, name]) =>
      h("span", {}, h("i", { class: `swatch ${phase}` }), `${name} `, h("b", {}, percent(shareOf(phase, times)))))),
  ];
}

// A worker's replicas take its processes, and so its GPUs, in order.
function processesOf(replica, shards) {
  const first = shards * Number(replica.split("/")[1] ?? 0);
  return h("small", { class: "group" }, `processes ${first}–${first + shards - 1}`);
}

function segment(phase, seconds, longest) {
  const style = { width: `${((100 * seconds) / longest).toFixed(1)}%` };
  return h("span", { class: phase, style, title: `${PHASES[phase]}: ${duration(seconds)}` }, h("span", {}, duration(seconds)));
}

const shareOf = (phase, times) => sum(times.map((time) => time[phase])) / sum(times.map(total));

// Shares follow speed, so a slow replica's bar may look like any other. Its time per micro-batch does not.
function stragglers(times) {
  const working = times.filter((time) => time.micro_batches).sort((a, b) => pace(a) - pace(b));
  const usual = working[(working.length - 1) >> 1];
  const slow = working.filter((time) =>
    pace(time) > SLOW * pace(usual) && (pace(time) - pace(usual)) * time.micro_batches > NOTABLE_SHARE * total(time));
  return new Map(slow.reverse().map((time) => [time, usual]));
}

function findings(times, slow) {
  const ofReplicas = [...slow].slice(0, 3).map(([time, usual]) => {
    const excess = (phase) => time[phase] / time.micro_batches - usual[phase] / usual.micro_batches;
    const cause = excess("load") > excess("compute") ? "loading" : "compute";
    return `${time.replica} takes ${number(pace(time) / pace(usual), 2)} times as long for a micro-batch as ${usual.replica}, mostly in ${cause}.`;
  });
  const ofPhases = Object.keys(ADVICE).filter((phase) => shareOf(phase, times) > LARGE_SHARE);
  return [...ofReplicas, ...ofPhases.map((phase) => `${PHASES[phase]} takes ${percent(shareOf(phase, times))} of a step. ${ADVICE[phase]}`)];
}
