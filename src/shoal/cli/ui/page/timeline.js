// Loss, samples/s and replicas on one time axis, with each change of members marked.

import { clockAxis } from "./axes.js";
import { Chart, RIGHT } from "./chart.js";
import { empty, fill, h, onResize } from "./dom.js";
import { markRows, SIGNS } from "./marks.js";

const PANELS = [
  { title: "Loss", column: 2, height: 140 },
  { title: "Samples/s", column: 3, height: 76, fromZero: true },
  { title: "Replicas", column: 4, height: 60, fromZero: true, isWhole: true },
];
const MOST_RULES = 60;

export class Timeline {
  constructor(signal) {
    const redraw = () => this.history && this.show(this.history);
    this.panels = PANELS.map((panel) => ({ ...panel, chart: new Chart(panel.title, redraw, panel) }));
    [this.marks, this.legend] = [h("div"), h("div", { class: "legend" })];
    this.element = h("div", { class: "timeline" }, this.marks, this.panels.map(({ chart }) => chart.element), this.legend);
    this.panels.forEach(({ chart }) => (chart.element.hidden = true));
    onResize(this.element, signal, redraw);
  }

  show(history) {
    const { samples, events } = (this.history = history);
    if (samples.length < 2) return fill(this.marks, empty("Nothing to plot yet."));
    const changes = events.filter((event) => event.change && event.time >= samples[0][0] - 1);
    const start = Math.min(samples[0][0], changes[0]?.time ?? Infinity), end = Math.max(samples.at(-1)[0], changes.at(-1)?.time ?? 0);
    const margins = this.panels.map(({ chart, column }) => {
      chart.element.hidden = samples.every((sample) => sample[column] === null);
      return chart.take([{ colour: 0, points: samples.map((sample) => [sample[0], sample[column]]) }]);
    });
    const left = Math.max(...margins), width = this.element.clientWidth;
    // So many rules would hide the curves.
    const marks = changes.length > MOST_RULES ? changes.filter(({ change }) => change === "non-finite") : changes;
    for (const panel of this.panels) panel.chart.draw(left, clockAxis, [start, end], { marks, isLabelled: panel === this.panels.at(-1) });
    fill(this.marks, markRows(changes, (time) => left + ((width - left - RIGHT) * (time - start)) / (end - start), width));
    const kinds = Object.keys(SIGNS).reverse().filter((kind) => changes.some(({ change }) => change === kind));
    fill(
      this.legend,
      kinds.map((kind) => h("span", {}, h("span", { class: kind }, SIGNS[kind]), ` ${kind === "non-finite" ? "first NaN or infinite loss" : kind}`)),
      changes.some((event) => event.pause !== undefined) && h("span", {}, "A mark shows the pause that it cost, or the total of several."),
    );
  }
}
