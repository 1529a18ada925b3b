// The marks above a timeline. Each kind has a row, so that none hides another, and neighbours in a
// row that would touch become one mark with their count and their total pause.

import { h } from "./dom.js";
import { clock, duration } from "./format.js";

export const SIGNS = { "non-finite": "◆", failure: "✕", leave: "▼", join: "▲" };
const WIDTH = 112, SIGN = 10, TOLD = 8;

export function markRows(events, x, width) {
  return Object.keys(SIGNS).map((kind) => {
    const groups = [], start = (event) => (x(event.time) + WIDTH - SIGN > width ? x(event.time) + SIGN - WIDTH : x(event.time) - SIGN);
    for (const event of events.filter(({ change }) => change === kind)) {
      const last = groups.at(-1);
      if (last && start(event) < start(last[0]) + WIDTH) last.push(event);
      else groups.push([event]);
    }
    return groups.length && h("div", { class: "marks" }, groups.map((group) => mark(kind, group, x(group[0].time), width)));
  });
}

function mark(kind, events, at, width) {
  const pauses = events.map((event) => event.pause).filter((pause) => pause !== undefined);
  const words = [events.length > 1 && `${events.length}×`, pauses.length && duration(pauses.reduce((a, b) => a + b))].filter(Boolean);
  const told = events.slice(0, TOLD).map((event) => `${clock(event.time)} ${event.message}`);
  const title = [...told, ...(events.length > TOLD ? [`and ${events.length - TOLD} more`] : [])].join("\n");
  const isAtTheEnd = at + WIDTH - SIGN > width;
  const style = isAtTheEnd ? { right: `${width - at - SIGN}px` } : { left: `${at - SIGN}px` };
  return h("span", { class: `change ${kind}${isAtTheEnd ? " end" : ""}`, style, title }, h("i", {}, SIGNS[kind]), h("span", {}, kind === "non-finite" ? "NaN" : words.join(" ") || (kind === "join" ? "start" : kind)));
}
