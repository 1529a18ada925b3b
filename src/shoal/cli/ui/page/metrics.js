// What `run.log` wrote, for one job or several: a plot for each name, by step or by time.

import { repeat } from "./api.js";
import { elapsedAxis, stepAxis } from "./axes.js";
import { Chart } from "./chart.js";
import { button, code, empty, fill, h, onResize } from "./dom.js";
import { number } from "./format.js";

export const COLOURS = 8;
const AT_ONCE = 12;

export const metricsTab = (signal, job) => new Metrics(signal, [job]);

export class Metrics {
  constructor(signal, jobs) {
    this.tracks = jobs.map((job) => new Track(job, jobs.length > 1));
    Object.assign(this, { charts: new Map(), isByTime: false, limit: AT_ONCE });
    const change = (changes) => {
      Object.assign(this, changes);
      this.draw();
      hurry();
    };
    this.filter = h("input", { type: "search", placeholder: "Filter by name", "aria-label": "Filter by name", oninput: () => change() });
    this.axes = ["Step", "Time"].map((label) => button(label, () => change({ isByTime: label === "Time" })));
    this.more = button("Show more", () => change({ limit: this.limit + AT_ONCE }), { hidden: true });
    [this.note, this.grid, this.absence] = [h("span", { class: "quiet", role: "status" }), h("div", { class: "charts" }), h("div")];
    const axes = h("div", { class: "segmented", role: "group", "aria-label": "Horizontal axis" }, this.axes);
    this.element = h("div", {}, h("div", { class: "controls toolbar" }, this.filter, this.note, axes), this.grid, this.absence, this.more);
    onResize(this.element, signal, () => this.draw());
    const hurry = repeat(signal, 2, async () => {
      const names = this.names().slice(0, this.limit);
      const outcomes = await Promise.allSettled(this.tracks.map((track) => track.refresh(names)));
      this.hasAnswers = true;
      this.draw();
      const failure = outcomes.find(({ reason }) => reason && !reason.isGone);
      if (failure) throw failure.reason;
      if (this.tracks.some((track) => track.isReading) || String(names) !== String(this.names().slice(0, this.limit))) hurry();
    });
  }

  // The loss comes first, and the rest in the order in which they were logged.
  names() {
    const all = new Set(this.tracks.flatMap((track) => track.names())), wanted = this.filter.value.toLowerCase();
    return [...all].filter((name) => name.toLowerCase().includes(wanted)).sort((a, b) => (b === "loss") - (a === "loss"));
  }

  draw() {
    const names = this.names(), shown = names.slice(0, this.limit), isOne = this.tracks.length === 1;
    this.axes.forEach((each, index) => (each.ariaPressed = this.isByTime === Boolean(index)));
    this.more.hidden = names.length <= this.limit;
    this.note.textContent = this.tracks.some((track) => track.isReading) ? "Reading the metrics…" : "";
    const none = this.filter.value ? ["No metric has that in its name."] : ["Nothing is logged yet. Call ", code("run.log(loss=step.loss)"), " in the loop."];
    fill(this.absence, this.hasAnswers && !names.length && h("section", { class: "card" }, empty(none)));
    const charts = shown.map((name) => this.charts.get(name) ?? new Chart(name, () => this.draw()));
    if (String(shown) !== String([...this.charts.keys()])) this.grid.replaceChildren(...charts.map((chart) => chart.element));
    this.charts = new Map(charts.map((chart) => [chart.title, chart]));
    const series = shown.map((name) =>
      this.tracks.map((track, index) => ({ label: !isOne && track.job.key, colour: index % COLOURS, points: track.points(name, this.isByTime) })));
    const ends = series.flat().flatMap(({ points }) => (points.length ? [points[0][0], points.at(-1)[0]] : []));
    const extent = ends.length ? [Math.min(0, ...ends), Math.max(...ends)] : [0, 1];
    charts.forEach((chart, index) => {
      const latest = this.tracks[0].latest[chart.title];
      chart.value.textContent = !isOne ? "" : latest === null ? "not finite" : number(latest);
      chart.draw(chart.take(series[index]), this.isByTime ? elapsedAxis : stepAxis, extent);
    });
  }
}

// What the coordinator samples is a column of the history. It makes jobs comparable that log nothing.
const SAMPLED = new Map([["loss", 2], ["samples/s", 3]]);

class Track {
  constructor(job, withSampled) {
    Object.assign(this, { job, withSampled, latest: {}, curves: {}, samples: [] });
  }

  async refresh(names) {
    this.isReading = false;
    const [metrics, history] = await Promise.all([this.job.ask("metrics", { names: JSON.stringify(names) }), this.job.ask("history")]);
    Object.assign(this, { latest: metrics.latest, curves: metrics.curves, isReading: !metrics.is_complete, samples: kept(history.samples) });
  }

  names() {
    const sampled = [...SAMPLED].filter(([, column]) => this.withSampled && this.samples.some((sample) => sample[column] !== null));
    return [...Object.keys(this.latest), ...sampled.map(([name]) => name)];
  }

  points(name, isByTime) {
    if (!Object.hasOwn(this.latest, name)) {
      const column = SAMPLED.get(name), samples = this.samples.filter((sample) => column && sample[column] !== null);
      return samples.map((sample) => [sample[isByTime ? 0 : 1], sample[column]]);
    }
    const points = (Object.hasOwn(this.curves, name) ? this.curves[name] : [])
      .map(([step, mean, least, most, nonFinite]) => [nonFinite ?? step, mean, least, most, nonFinite !== null]);
    return isByTime ? points.map(([step, ...rest]) => [this.timeOf(step), ...rest]).filter(([time]) => time !== null) : points;
  }

  // A line of metrics has no time, so that it is the same in every run. The history tells when its step was.
  timeOf(step) {
    const next = this.samples.findIndex((sample) => sample[1] > step);
    if (next < 0) return this.samples.find((sample) => sample[1] === step)?.[0] ?? null;
    if (next === 0) return null;
    const [[before, first], [after, last]] = this.samples.slice(next - 1, next + 1);
    return before + ((after - before) * (step - first)) / (last - first);
  }
}

// Timed from when training began, and without the steps that a return to a checkpoint undid.
function kept(samples) {
  const began = samples.findIndex((sample) => sample[4] > 0), result = [];
  for (const [time, ...rest] of began < 0 ? [] : samples.slice(began).reverse()) {
    if (!result.length || rest[0] <= result.at(-1)[1]) result.push([time - samples[began][0], ...rest]);
  }
  return result.reverse();
}
