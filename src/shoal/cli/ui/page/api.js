// Asking the server, again and again, and saying when that fails.

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.isGone = status === 404 || status === 410;
  }
}

export async function ask(path, query = {}, method = "GET") {
  const headers = { Authorization: `Bearer ${localStorage.token}` };
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, { method, headers })
    .catch(() => { throw new Refusal("`shoal ui` does not answer"); });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(answer.error, response.status);
  return answer;
}

export class Job {
  constructor(name, namespace) {
    Object.assign(this, { name, namespace });
    this.key = namespace ? `${namespace}/${name}` : name;
  }

  static fromKey = (key) => new Job(...key.split("/").reverse());

  // Once `createdAt` is set, the server refuses to take another job of this name for it.
  ask(part, query = {}, method = "GET") {
    const identity = { namespace: this.namespace, created_at: this.createdAt };
    return ask(`jobs/${encodeURIComponent(this.name)}/${part}`, { ...identity, ...query }, method);
  }

  link(more = {}) {
    return `#${new URLSearchParams({ job: this.name, ...(this.namespace && { namespace: this.namespace }), ...more })}`;
  }
}

export const isActive = (status) => ["PENDING", "RUNNING", "SCALING"].includes(status.status);

const troubles = new Map();

export function report(source, text) {
  if (text) troubles.set(source, text);
  else troubles.delete(source);
  const banner = document.getElementById("trouble");
  banner.textContent = [...new Set(troubles.values())].join("\n");
  banner.hidden = !troubles.size;
}

// Until `signal` says that the view is gone. One call ends before the next begins. A hidden tab makes
// only the first. Returns a function that brings the next call forward.
export function repeat(signal, seconds, work) {
  let wake = () => {};
  const hurry = () => wake();
  document.addEventListener("visibilitychange", hurry, { signal });
  signal.addEventListener("abort", hurry);
  queueMicrotask(async () => {
    for (let isFirst = true; !signal.aborted; isFirst = false) {
      const woken = new Promise((resolve) => (wake = resolve));
      try {
        if (isFirst || !document.hidden) await work();
        report(work, "");
      } catch (error) {
        report(work, error.isGone ? "" : error.message); // A job's page says by itself that it is gone.
      }
      setTimeout(wake, seconds * 1000);
      await woken;
    }
    report(work, "");
  });
  return hurry;
}
