// One plot of one or more series. A point is [x, y, least, most, isNonFinite], where y may be null
// and the rest may be missing.

import { logAxis, valueAxis } from "./axes.js";
import { button, fill, h } from "./dom.js";
import { number } from "./format.js";

export const RIGHT = 8;
const TOP = 8, BOTTOM = 24, CHARACTER = 7, ROOM_FOR_A_TICK = 110, FEW_POINTS = 30;

export class Chart {
  // `redraw` is the owner's, which may have other charts to keep in line with this one.
  constructor(title, redraw, { height = 170, fromZero = false, isWhole = false } = {}) {
    Object.assign(this, { title, height, fromZero, isWhole, wantsLog: null, pointer: null });
    this.toggle = button("Log scale", () => {
      this.wantsLog = !this.isLog;
      redraw();
    }, { class: "small", "aria-label": `Log scale for ${title}` });
    [this.value, this.canvas, this.overlay] = [h("span", { class: "quiet" }), h("div"), h("div", { class: "overlay" })];
    const point = (event) => {
      this.pointer = event.type === "pointerleave" ? null : event.clientX - this.canvas.getBoundingClientRect().left;
      this.drawReadout();
    };
    this.element = h(
      "figure",
      { "data-plot": title },
      h("figcaption", {}, h("b", {}, title), this.value, !fromZero && this.toggle),
      h("div", { class: "plot", onpointermove: point, onpointerleave: point }, this.canvas, this.overlay),
    );
  }

  // Returns the margin that its labels need. A series has `points`, a `colour` and perhaps a `label`.
  take(series) {
    const values = series.flatMap(({ points }) => points.flatMap((point) => point.slice(1, 4)))
      .filter((value) => value !== null && Math.abs(value) < 1e300).sort((a, b) => a - b);
    const positive = values.filter((value) => value > 0), count = Math.round(this.height / 30);
    // A few huge values would flatten all the others.
    const needsLog = !this.fromZero && values[0] >= 0 && positive.at(-1) > 1000 * positive[positive.length >> 3];
    this.isLog = positive.length > 0 && (this.wantsLog ?? needsLog);
    this.toggle.ariaPressed = this.isLog;
    this.series = series;
    this.up = this.isLog
      ? logAxis(positive[0], positive.at(-1), count)
      : valueAxis(this.fromZero ? 0 : values[0] ?? 0, values.at(-1) ?? 1, count, this.isWhole);
    return 14 + CHARACTER * Math.max(4, ...this.up.ticks.map(([, text]) => text.length));
  }

  draw(left, makeAxis, [low, high], { marks = [], isLabelled = true } = {}) {
    const width = this.canvas.clientWidth, right = width - RIGHT, bottom = TOP + this.height;
    if (right <= left) return;
    this.across = makeAxis(low, high > low ? high : low + 1, Math.max((right - left) / ROOM_FOR_A_TICK, 3.5));
    const x = (this.x = (value) => left + (right - left) * this.across.place(value));
    const y = (this.y = (value) => bottom - this.height * this.up.place(value));
    const fits = ([value, text]) => x(value) + (CHARACTER * text.length) / 2 <= width;
    const upright = (value, kind) => h("line", { class: `rule ${kind}`, x1: x(value), x2: x(value), y1: TOP, y2: bottom });
    fill(this.canvas, h(
      "svg",
      { width, height: bottom + (isLabelled ? BOTTOM : TOP), role: "img", "aria-label": this.title },
      h("g", { class: "up" }, this.up.ticks.map(([value, text]) => [
        h("line", { class: "grid", x1: left, x2: right, y1: y(value), y2: y(value) }),
        h("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text),
      ])),
      h("g", { class: "across" }, isLabelled && this.across.ticks.filter(fits).map(([value, text]) =>
        h("text", { x: x(value), y: bottom + 18, "text-anchor": "middle" }, text))),
      h("g", {}, marks.map(({ time, change }) => upright(time, change))),
      this.series.map(({ points, colour }) => h("g", { class: `series-${colour}` }, this.curve(points), this.firstNonFinite(points, upright, right))),
    ));
    this.drawReadout();
  }

  isDrawable = (value) => value !== null && Math.abs(value) < 1e300 && (value > 0 || !this.isLog);

  curve(points) {
    const runs = [[]], at = (across, up) => `${this.x(across).toFixed(1)},${this.y(up).toFixed(1)}`;
    for (const point of points) {
      if (this.isDrawable(point[1])) runs.at(-1).push(point);
      else if (runs.at(-1).length) runs.push([]);
    }
    const line = (run) => run.map(([x, y], i) => (!i ? `M${at(x, y)}` : this.isWhole ? `L${at(x, run[i - 1][1])}L${at(x, y)}` : `L${at(x, y)}`));
    const edge = (run, column) => run.map((point) => at(point[0], this.isDrawable(point[column]) ? point[column] : point[1]));
    const banded = runs.filter((run) => run.some(([, , least, most]) => least < most));
    const dots = runs.filter((run) => run.length === 1 || (points.length <= FEW_POINTS && run[0]?.length > 2)).flat();
    return [
      h("path", { class: "band", d: banded.map((run) => `M${[...edge(run, 3), ...edge(run, 2).reverse()].join("L")}Z`).join("") }),
      h("path", { class: "curve", d: runs.flatMap(line).join("") }),
      h("g", {}, dots.map(([x, y]) => h("circle", { cx: this.x(x), cy: this.y(y), r: 2.2 }))),
    ];
  }

  firstNonFinite(points, upright, right) {
    const [first] = points.find((point) => point[4]) ?? [];
    if (first === undefined) return null;
    const [side, offset] = this.x(first) > right - 40 ? ["end", -5] : ["start", 5];
    return [upright(first, "non-finite"), h("text", { class: "non-finite", x: this.x(first) + offset, y: TOP + 13, "text-anchor": side }, "NaN")];
  }

  drawReadout() {
    if (this.pointer === null || !this.x) return fill(this.overlay);
    const distance = (point) => Math.abs(this.x(point[0]) - this.pointer), nearer = (a, b) => (distance(b) < distance(a) ? b : a);
    const nearest = this.series.filter(({ points }) => points.length).map((series) => [series, series.points.reduce(nearer)]);
    if (!nearest.length) return fill(this.overlay);
    const [across] = nearest.map(([, point]) => point).reduce(nearer), at = this.x(across);
    const shown = nearest.filter(([{ points }]) => this.x(points[0][0]) - 4 <= at && at <= this.x(points.at(-1)[0]) + 4);
    const side = at > this.canvas.clientWidth / 2 ? { right: `${this.canvas.clientWidth - at + 10}px` } : { left: `${at + 10}px` };
    fill(
      this.overlay,
      h("i", { class: "hair", style: { left: `${at}px`, top: `${TOP}px`, height: `${this.height}px` } }),
      h("div", { class: "readout", style: side }, h("div", { class: "quiet" }, this.across.describe(across)), shown.map(([{ label, colour }, [, y, least, most]]) =>
        h(
          "div",
          {},
          h("i", { class: `swatch series-${colour}` }),
          label && `${label} `,
          h("b", {}, number(y, 6)),
          !label && least < most && h("span", { class: "quiet" }, ` ${number(least)} to ${number(most)}`),
        ))),
    );
  }
}
