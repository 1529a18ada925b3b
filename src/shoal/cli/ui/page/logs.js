// The end of a job's log, or the last lines that match a search. The server looks through a part
// of the log at a time, so a long search shows what it has, and ends when the text changes.

import { fill, h, repeat, report } from "./dom.js";

const ENOUGH = 200;

export function logPanel(signal, fetchLines) {
  const input = h("input", { type: "search", placeholder: "Search the log", "aria-label": "Search the log" });
  const more = h("button", { type: "button", hidden: "" }, "Earlier");
  const note = h("span", { class: "quiet", role: "status" });
  const view = h("pre", { class: "log", tabindex: 0 });
  let lines = [], earlier = null, search = 0, isLive = true;

  function show(keepsTheEnd) {
    const fromTheEnd = keepsTheEnd ? 0 : view.scrollHeight - view.scrollTop - view.clientHeight;
    fill(view, lines.map(([instance, , text]) => h("div", {}, h("span", { class: "quiet" }, `[${instance}] `), text)));
    view.scrollTop = view.scrollHeight - view.clientHeight - fromTheEnd;
    more.hidden = !earlier;
  }

  async function goBack(isNew) {
    const mine = ++search, wanted = (isNew ? 0 : lines.length) + ENOUGH;
    if (isNew) [lines, earlier] = [[], ""];
    note.textContent = "Searching…";
    while (lines.length < wanted && earlier !== null) {
      const found = await fetchLines({ text: input.value, before: earlier }).catch((error) => report("action", error.message));
      if (!found || mine !== search || signal.aborted) return;
      [lines, earlier] = [[...found.lines, ...lines], found.earlier];
      show(isNew);
    }
    note.textContent = isLive ? "" : `${lines.length} ${lines.length === 1 ? "line" : "lines"}`;
  }

  input.addEventListener("input", () => {
    isLive = !input.value;
    goBack(true);
  });
  more.addEventListener("click", () => {
    isLive = false;
    goBack(false);
  });
  repeat(signal, 1.5, async () => {
    const isAtTheEnd = () => view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    if (!isLive || !isAtTheEnd()) return;
    const found = await fetchLines({});
    if (!isLive || !isAtTheEnd()) return;
    ({ lines, earlier } = found);
    show(true);
  });
  return h("div", {}, h("div", { class: "controls" }, input, more, note), view);
}
