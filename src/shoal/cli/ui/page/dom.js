// Building elements, asking the server, and writing numbers. Nothing here parses HTML, so what
// comes from a job stays text.

const SVG = new Set(["svg", "g", "path", "line", "text", "title", "rect"]);

export function h(tag, attributes = {}, ...children) {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

// Leaves an unchanged part alone, so that a selection or a click in it survives.
export function fill(parent, ...children) {
  const fresh = parent.cloneNode();
  fresh.append(...children.flat().filter(Boolean));
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

export function table(heads, rows) {
  const head = h("tr", {}, heads.map((text) => h("th", {}, text)));
  const body = rows.map((cells) => h("tr", {}, cells.map((cell) => h("td", {}, cell))));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

export const badge = (status) => h("span", { class: `badge ${status.toLowerCase()}` }, status);

export async function ask(path, query = {}, method = "GET") {
  const headers = { Authorization: `Bearer ${sessionStorage.token}` };
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, { method, headers })
    .catch(() => { throw new Error("`shoal ui` does not answer"); });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

const troubles = new Map();

export function report(source, text) {
  if (text) troubles.set(source, text);
  else troubles.delete(source);
  const banner = document.getElementById("trouble");
  banner.textContent = [...new Set(troubles.values())].join("\n");
  banner.hidden = !troubles.size;
}

// Until `signal` says that the view is gone. One call ends before the next begins.
export async function repeat(signal, seconds, work) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) await work();
      report(work, "");
    } catch (error) {
      report(work, error.message);
    }
    await new Promise((resolve) => {
      const wake = AbortSignal.any([signal, AbortSignal.timeout(seconds * 1000)]);
      if (wake.aborted) resolve();
      wake.addEventListener("abort", resolve);
    });
  }
  report(work, "");
}

export function number(value) {
  if (value === null || value === undefined) return "–";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString("en", digits);
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${number(Math.round((10 * seconds) / size) / 10)} ${unit}`;
}

export const clock = (time, withDay) =>
  new Date(time * 1000).toLocaleString("en", {
    hourCycle: "h23", hour: "2-digit", minute: "2-digit",
    ...(withDay ? { month: "short", day: "numeric" } : { second: "2-digit" }),
  });

export const steps = (job) => number(job.step) + (job.total_steps ? ` / ${number(job.total_steps)}` : "");
export const isActive = (job) => ["PENDING", "RUNNING", "SCALING"].includes(job.status);
