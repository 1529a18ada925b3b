// A line of a terminal's output as elements: in its colours, with a search's hits marked.

import { h } from "./dom.js";

// The server's search leaves out the same sequences, in common/job/log.py.
const ESCAPE = /(\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])?)/;
const STYLES = {
  1: { fontWeight: "bold" }, 2: { opacity: "0.7" }, 3: { fontStyle: "italic" }, 4: { textDecoration: "underline" },
  22: { fontWeight: "", opacity: "" }, 23: { fontStyle: "" }, 24: { textDecoration: "" }, 39: { color: "" }, 49: { background: "" },
};

// Pieces of text, each with its style.
export function runsOf(text) {
  let style = {};
  return text.split(ESCAPE).flatMap((piece, index) => {
    if (index % 2 === 0) return piece ? [[piece, style]] : [];
    const codes = /^\x1b\[([\d;]*)m$/.exec(piece);
    if (codes) style = restyled(style, codes[1].split(";").map(Number));
    return [];
  });
}

function restyled(style, codes) {
  while (codes.length) {
    const code = codes.shift(), [tens, ones] = [Math.floor(code / 10), code % 10];
    const isColour = [3, 4, 9, 10].includes(tens) && ones < 9;
    const colour = isColour && (ones < 8 ? indexed(ones) : codes.shift() === 5 ? indexed(codes.shift()) : `rgb(${codes.splice(0, 3)})`);
    // A background is faint, so that any text on it can be read in both themes.
    if (isColour) style = { ...style, ...(tens % 3 ? { background: `color-mix(in srgb, ${colour} 25%, transparent)` } : { color: colour }) };
    else style = code ? { ...style, ...STYLES[code] } : {};
  }
  return style;
}

function indexed(index) {
  if (index < 16) return `var(--ansi-${index % 8})`;
  if (index >= 232) return `rgb(${Array(3).fill(8 + 10 * (index - 232))})`;
  return `rgb(${[36, 6, 1].map((unit) => Math.floor((index - 16) / unit) % 6).map((level) => level && 55 + 40 * level)})`;
}

const folded = (text) => text.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());

// A hit may span several runs.
export function highlighted(runs, wanted) {
  const plain = folded(runs.map(([text]) => text).join("")), needle = folded(wanted), edges = [];
  for (let at = needle ? plain.indexOf(needle) : -1; at >= 0; at = plain.indexOf(needle, at + needle.length)) edges.push(at, at + needle.length);
  let start = 0;
  return runs.map(([text, style]) => {
    const cuts = [0, ...edges.map((edge) => Math.max(edge - start, 0)), text.length];
    start += text.length;
    const pieces = cuts.slice(1).map((end, index) => text.slice(cuts[index], end));
    return h("span", { style }, pieces.map((piece, index) => (index % 2 ? piece && h("mark", {}, piece) : piece)));
  });
}
