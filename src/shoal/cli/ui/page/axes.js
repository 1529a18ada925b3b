// An axis has `ticks`, each a value with its label, and `place`, which takes a value to a share of its length.

import { clock, duration, number, scientific, whole } from "./format.js";

const TIME_STEPS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400, 172800, 604800];

const range = (first, last) => Array.from({ length: last - first + 1 }, (_, index) => first + index);
const exponent = (value) => Math.floor(Math.log10(value) + 1e-9);
const linear = (low, high) => (value) => (value - low) / (high - low);

function roundStep(span, count) {
  const power = 10 ** exponent(span / count);
  return power * [1, 2, 5, 10].find((factor) => span / (power * factor) <= count * 1.001);
}

// With as many digits as it takes to tell ticks apart that are `step` from each other.
function label(value, step, largest) {
  if (!value) return "0";
  if (largest >= 1e7 || largest < 1e-3) return scientific(value, Math.max(exponent(Math.abs(value)) - exponent(step), 0));
  const decimals = Math.max(-exponent(step), 0);
  return value.toLocaleString("en", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

export function valueAxis(low, high, count, isWhole) {
  if (high - low <= 1e-12 * Math.abs(high)) [low, high] = high ? [low - Math.abs(low) / 10, high + Math.abs(high) / 10] : [0, 1];
  const step = Math.max(roundStep(high - low, count), isWhole ? 1 : 0);
  const values = range(Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)).map((index) => index * step);
  const largest = Math.max(-values[0], values.at(-1));
  return { ticks: values.map((value) => [value, label(value, step, largest)]), place: linear(values[0], values.at(-1)) };
}

export function logAxis(low, high, count) {
  const logarithmic = (least, most) => (value) => linear(Math.log(least), Math.log(most))(Math.log(value));
  if (high < 10 * low) {
    const ticks = valueAxis(low, high, count).ticks.filter(([value]) => value > 0);
    return { ticks, place: logarithmic(Math.min(low, ticks[0][0]), ticks.at(-1)[0]) };
  }
  const step = Math.ceil(Math.log10(high / low) / count);
  const values = range(Math.floor(Math.log10(low) / step), Math.ceil(Math.log10(high) / step)).map((index) => Number(`1e${index * step}`));
  const isPlain = values[0] >= 1e-3 && values.at(-1) <= 1e6;
  return { ticks: values.map((value) => [value, isPlain || value === 1 ? number(value) : scientific(value)]), place: logarithmic(values[0], values.at(-1)) };
}

// The three kinds of horizontal axis. `describe` is for the value under the pointer.

function ticksWithin(low, high, step, text, offset = 0) {
  const ticks = range(Math.ceil((low - offset) / step), Math.floor((high - offset) / step)).map((index) => index * step + offset);
  return { ticks: ticks.map((value) => [value, text(value)]), place: linear(low, high) };
}

const timeStep = (span, count) => TIME_STEPS.find((step) => span / step <= count) ?? 86400 * roundStep(span / 86400, count);

export function stepAxis(low, high, count) {
  return { ...ticksWithin(low, high, Math.max(roundStep(high - low, count), 1), whole), describe: (step) => `Step ${whole(step)}` };
}

export function elapsedAxis(low, high, count) {
  const step = timeStep(high - low, count);
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([seconds]) => step >= seconds);
  return { ...ticksWithin(low, high, step, (time) => `${whole(time / size)} ${unit}`), describe: (time) => `After ${duration(time)}` };
}

export function clockAxis(low, high, count) {
  const step = timeStep(high - low, count), offset = new Date(low * 1000).getTimezoneOffset() * 60;
  return { ...ticksWithin(low, high, step, (time) => clock(time, step >= 3600), offset), describe: (time) => clock(time, step >= 3600) };
}
