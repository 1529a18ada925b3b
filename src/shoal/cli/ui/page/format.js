// Numbers and times, as people read them.

export const whole = (value) => Math.round(value).toLocaleString("en");
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => `${Math.round(100 * share)}%`;
export const scientific = (value, decimals) => value.toExponential(decimals).replace("e+", "e");

export function number(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-3)) return scientific(Number(value.toPrecision(digits)));
  return size >= 10 ** digits ? whole(value) : value.toLocaleString("en", { maximumSignificantDigits: digits });
}

export function duration(seconds) {
  if (seconds < 1) return `${number(Math.round(seconds * 1e5) / 100, seconds < 0.1 ? 2 : 3)} ms`;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${number(Math.round((10 * seconds) / size) / 10)} ${unit}`;
}

export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${number(count / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const clock = (time, withDay) =>
  new Date(time * 1000).toLocaleString("en", {
    hourCycle: "h23", hour: "2-digit", minute: "2-digit",
    ...(withDay ? { month: "short", day: "numeric" } : { second: "2-digit" }),
  });

export const steps = (status) => whole(status.step) + (status.total_steps ? ` / ${whole(status.total_steps)}` : "");
export const loss = (status) => (status.loss === null && status.non_finite_step !== null ? "not finite" : number(status.loss));
