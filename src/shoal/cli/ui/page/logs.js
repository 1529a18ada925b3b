// The end of a job's log, the last lines that match a search, or the lines round one of those. The
// server looks through a part of the log at a time, so a long search shows what it has so far.

import { highlighted, runsOf } from "./ansi.js";
import { repeat, report } from "./api.js";
import { button, h } from "./dom.js";
import { plural } from "./format.js";

const PAGE = 200, MOST_LINES = 2000;

export const logTab = (signal, job) => new Log(signal, job);

class Log {
  constructor(signal, job) {
    Object.assign(this, { signal, job, turn: 0 });
    this.input = h("input", { type: "search", placeholder: "Search the log", "aria-label": "Search the log", oninput: () => this.follow() });
    this.note = h("span", { class: "quiet", role: "status" });
    this.buttons = {
      earlier: button("Earlier", () => this.run({ isFollowing: false }, () => this.goBack())),
      later: button("Later", () => this.run({}, () => this.goOn())),
      follow: button("Follow", () => this.follow(), { class: "primary" }),
    };
    this.view = h("div", { class: "log", tabindex: 0, onscroll: () => this.onScroll() });
    const buttons = h("div", { class: "controls" }, Object.values(this.buttons));
    this.element = h("section", { class: "card", "aria-label": "Log" }, h("div", { class: "controls toolbar" }, this.input, this.note, buttons), this.view);
    this.follow();
    repeat(signal, 1, () => this.isFollowing && !this.isBusy && this.catchUp());
  }

  follow() {
    this.view.replaceChildren();
    this.run({ text: this.input.value, isFollowing: true, isContext: false, earlier: null, later: null }, async () => {
      await this.catchUp();
      if (this.view.children.length < PAGE) await this.goBack();
    });
  }

  showContext(end) {
    this.run({ text: "", isFollowing: false, isContext: true }, async () => {
      this.replace(await this.ask({ before: end, ahead: PAGE / 2 }));
      const line = [...this.view.children].find((each) => each.dataset.end === end);
      line?.classList.add("chosen");
      this.view.scrollTop = line?.offsetTop - this.view.clientHeight / 2;
    });
  }

  // What the user asks for supersedes all that is under way.
  async run(changes, work) {
    const turn = ++this.turn;
    this.change({ ...changes, isBusy: true });
    await work().catch((error) => turn === this.turn && report("action", error.message));
    if (turn === this.turn) this.change({ isBusy: false });
  }

  async ask(query) {
    const turn = this.turn, found = await this.job.ask("logs", { text: this.text, ...query });
    if (turn !== this.turn || this.signal.aborted) throw new Error(); // With no message, it is not reported.
    return found;
  }

  async catchUp() {
    const found = await this.ask({ after: this.later });
    if (!this.isFollowing) return;
    if (found.adjoins) this.append(found);
    else this.replace(found);
    while (this.view.children.length > MOST_LINES) {
      this.earlier = this.view.firstChild.dataset.end;
      this.view.firstChild.remove();
    }
    this.view.scrollTop = this.view.scrollHeight;
    this.change();
  }

  async goBack() {
    for (const enough = this.view.children.length + PAGE; this.earlier && this.view.children.length < enough; ) {
      const found = await this.ask({ before: this.earlier }), fromTheEnd = this.view.scrollHeight - this.view.scrollTop;
      this.view.prepend(...this.lines(found));
      this.view.scrollTop = this.view.scrollHeight - fromTheEnd;
      this.change({ earlier: found.earlier });
    }
  }

  async goOn() {
    this.append(await this.ask({ before: this.later, ahead: PAGE, after: this.later }));
  }

  replace(found) {
    this.view.replaceChildren();
    this.earlier = found.earlier;
    this.append(found);
  }

  append(found) {
    this.view.append(...this.lines(found));
    this.later = found.later;
  }

  lines({ lines, cut, ends }) {
    return lines.map((line, index) => this.line(line, cut[index], ends[index] ?? false));
  }

  line([instance, , text], cut, end) {
    const content = highlighted([[`[${instance}] `, { color: "var(--quiet)" }], ...runsOf(text)], this.input.value);
    const row = h("div", { "data-end": end }, h("span", { class: "text" }, content));
    if (cut) {
      const expand = () => this.run({ isFollowing: false }, async () =>
        row.replaceWith(...this.lines(await this.ask({ text: "", before: end, whole: 1 }))));
      const hidesAHit = this.text && !row.querySelector("mark");
      row.firstChild.append(button(`… ${plural(cut, "more character")}`, expand, { class: hidesAHit ? "small hit" : "small", disabled: !end }));
    }
    if (this.text && end) row.append(button("Context", () => this.showContext(end), { class: "small" }));
    return row;
  }

  onScroll() {
    const isAtTheEnd = this.view.scrollHeight - this.view.scrollTop - this.view.clientHeight < 8;
    if (this.isFollowing && !isAtTheEnd) this.change({ isFollowing: false });
  }

  change(changes) {
    Object.assign(this, changes);
    const count = this.view.children.length, state = this.isFollowing ? "following" : "paused";
    const hits = this.isBusy ? "Searching…" : `${this.earlier ? "The last " : ""}${plural(count, "matching line")}, ${state}`;
    this.note.textContent = this.text ? hits : !this.isFollowing ? "Paused: new lines are not shown" : count || this.isBusy ? "Following" : "Nothing is logged yet";
    this.buttons.earlier.hidden = !this.earlier;
    this.buttons.later.hidden = !this.isContext;
    this.buttons.follow.hidden = this.isFollowing;
    this.buttons.follow.textContent = this.isContext && this.input.value ? "Back to the hits" : "Follow";
  }
}
