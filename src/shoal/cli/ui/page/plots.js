// Loss, samples/s and replicas on one time axis, with each change of members marked.

import { clock, duration, fill, h, number } from "./dom.js";

const LEFT = 56, RIGHT = 10, TOP = 34, GAP = 36, BOTTOM = 24;
const PANELS = [
  { title: "Loss", column: 2, height: 130 },
  { title: "Samples/s", column: 3, height: 80, fromZero: true },
  { title: "Replicas", column: 4, height: 60, fromZero: true, isWhole: true },
];
const SIGNS = { join: "▲", leave: "▼", failure: "✕" };
const TIME_STEPS = [1, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 604800];
const LABEL_WIDTH = 62;

export class Timeline {
  constructor(signal) {
    this.plot = h("div", { onpointermove: (event) => this.point(event) });
    this.readout = h("span", { class: "quiet" });
    const legend = Object.entries(SIGNS).map(([kind, sign]) => h("span", { class: kind }, `${sign} ${kind}`));
    this.element = h("div", {}, this.plot, h("div", { class: "legend" }, legend, this.readout));
    addEventListener("resize", () => this.history && this.show(this.history), { signal });
  }

  show(history) {
    const { samples, events } = (this.history = history);
    if (samples.length < 2) return fill(this.plot, h("p", { class: "quiet" }, "Nothing to plot yet."));
    const width = this.plot.clientWidth, [start, end] = [samples[0][0], samples.at(-1)[0]];
    const x = (this.x = (time) => LEFT + ((width - LEFT - RIGHT) * (time - start)) / (end - start));
    let bottom = TOP - GAP;
    const panels = PANELS.map((panel) => {
      const top = bottom + GAP;
      bottom = top + panel.height;
      return drawPanel(panel, samples, x, top, width);
    });
    const changes = events.filter((event) => event.change && event.time >= start);
    const size = { width, height: bottom + BOTTOM, role: "img", "aria-label": "Loss, samples/s and replicas over time" };
    fill(this.plot, h("svg", size, drawChanges(changes, x, bottom, width), panels, drawTimes(start, end, x, bottom, width)));
  }

  point(event) {
    if (!this.x) return;
    const at = event.clientX - this.plot.getBoundingClientRect().left;
    const [time, step, loss, rate, replicas] = this.history.samples.findLast(([t]) => this.x(t) <= at) ?? this.history.samples[0];
    this.readout.textContent =
      `${clock(time)}: step ${number(step)}, loss ${number(loss)}, ${number(rate)} samples/s, ${replicas} replicas`;
  }
}

function drawPanel({ title, column, height, fromZero, isWhole }, samples, x, top, width) {
  const values = samples.map((sample) => sample[column]).filter((value) => value !== null);
  const ticks = roundTicks(fromZero ? 0 : Math.min(...values), Math.max(...values), isWhole);
  const y = (value) => top + height - (height * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  let path = "", isDown = false;
  for (const sample of samples) {
    const value = sample[column];
    if (value !== null) {
      const [across, up] = [x(sample[0]).toFixed(1), y(value).toFixed(1)];
      path += !isDown ? `M${across},${up}h0` : isWhole ? `H${across}V${up}` : `L${across},${up}`;
    }
    isDown = value !== null;
  }
  return h(
    "g",
    {},
    ticks.flatMap((tick) => [
      h("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y(tick), y2: y(tick) }),
      h("text", { x: LEFT - 6, y: y(tick) + 4, "text-anchor": "end" }, number(tick)),
    ]),
    h("text", { class: "name", x: 0, y: top - 11 }, title),
    h("path", { class: "curve", d: path, "data-plot": title }),
  );
}

function roundTicks(low, high, isWhole) {
  if (!(high > low)) [low, high] = Number.isFinite(high) ? [low, low + (Math.abs(low) || 1)] : [0, 1];
  const power = 10 ** Math.floor(Math.log10((high - low) / 3));
  const step = Math.max(power * [1, 2, 5, 10].find((m) => (high - low) / (power * m) <= 3), isWhole ? 1 : 0);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Every change has a line and a tooltip. Its pause is written out where there is room.
function drawChanges(changes, x, bottom, width) {
  const places = changes.map((event) => Math.min(x(event.time), width - RIGHT));
  return changes.map((event, index) => {
    const at = places[index], room = (places[index + 1] ?? width + LABEL_WIDTH) - at;
    const pause = event.pause === undefined ? "" : duration(event.pause);
    const fitsAfter = room > LABEL_WIDTH && at + LABEL_WIDTH < width;
    const fitsBefore = at - (places[index - 1] ?? 0) > 2 * LABEL_WIDTH;
    const [side, offset] = fitsAfter ? ["start", 8] : ["end", -8];
    return h(
      "g",
      { class: `change ${event.change}` },
      h("title", {}, event.message),
      h("rect", { x: at - 4, y: 0, width: 8, height: bottom }),
      h("line", { x1: at, x2: at, y1: 15, y2: bottom }),
      h("text", { x: at, y: 11, "text-anchor": "middle" }, SIGNS[event.change]),
      (fitsAfter || fitsBefore) && h("text", { x: at + offset, y: 11, "text-anchor": side }, pause),
    );
  });
}

function drawTimes(start, end, x, bottom, width) {
  const step = TIME_STEPS.find((seconds) => x(start + seconds) - LEFT > 100) ?? end - start;
  const offset = new Date(start * 1000).getTimezoneOffset() * 60;
  const labels = [];
  for (let time = Math.ceil((start - offset) / step) * step + offset; x(time) < width - 36; time += step) {
    labels.push(h("text", { x: x(time), y: bottom + 18, "text-anchor": "middle" }, clock(time, step >= 3600)));
  }
  return labels;
}

export function bySize(rates, current) {
  const best = Math.max(...Object.values(rates));
  const rows = Object.entries(rates).map(([size, rate]) =>
    h(
      "div",
      { class: Number(size) === current ? "bar current" : "bar" },
      h("span", {}, size),
      h("progress", { value: rate, max: best }),
      h("span", {}, number(rate)),
    ));
  return rows.length ? rows : h("p", { class: "quiet" }, "A size is measured after a few seconds.");
}
