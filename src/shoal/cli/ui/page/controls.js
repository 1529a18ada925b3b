// The buttons that steer a job.

import { isActive, report } from "./api.js";
import { button, h } from "./dom.js";

export class Controls {
  constructor(job, onDone) {
    const post = (verb, query) => job.ask(verb, query, "POST");
    const actions = {
      Scale: () => post("scale", { workers: this.size.value }),
      Suspend: () => post("suspend"),
      Resume: () => post("resume"),
      Download: async () => location.assign(`downloads/${(await post("download")).ticket}`),
      Delete: async () => {
        if (!(await this.confirmDeletion(job.name))) return;
        await post("delete");
        location.hash = "";
      },
    };
    this.busy = new Set();
    const run = async (label) => {
      report("action", "");
      const done = actions[label]().catch((error) => report("action", error.message));
      this.busy.add(label);
      this.update(this.status);
      await done;
      this.busy.delete(label);
      this.isEdited &&= label !== "Scale";
      this.update(this.status);
      onDone();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      run("Scale");
    };
    this.size = h("input", { type: "number", min: 1, required: true, oninput: () => (this.isEdited = true) });
    const others = Object.keys(actions).slice(1).map((label) => button(label, () => run(label), { class: label === "Delete" && "danger" }));
    this.buttons = [h("button", {}, "Scale"), ...others];
    this.form = h("form", { class: "controls", onsubmit }, h("label", {}, "Workers", this.size), this.buttons[0]);
    this.element = h("div", { class: "controls" }, this.form, h("div", { class: "controls" }, others));
  }

  update(status) {
    this.status = status;
    // Some browsers give a button no focus, so the pointer on its way to one counts too.
    this.isEdited &&= this.form.contains(document.activeElement) || this.form.matches(":hover") || this.busy.has("Scale");
    if (!this.isEdited && this.size.value !== String(status.workers)) this.size.value = status.workers;
    const possible = { Scale: isActive(status), Suspend: isActive(status), Resume: ["SUSPENDED", "FAILED"].includes(status.status) };
    for (const each of this.buttons) {
      each.ariaBusy = this.busy.has(each.textContent);
      each.disabled = possible[each.textContent] === false || this.busy.has(each.textContent);
    }
    this.size.disabled = !possible.Scale;
  }

  confirmDeletion(name) {
    return new Promise((resolve) => {
      const onclose = () => {
        dialog.remove();
        resolve(dialog.returnValue === "delete");
      };
      const dialog = h(
        "dialog",
        { onclose, "aria-label": `Delete ${name}?` },
        h("h2", {}, `Delete ${name}?`),
        h("p", {}, "The job stops, and its log is removed. So are its checkpoints and output, unless they have a folder of your own."),
        h("form", { method: "dialog", class: "controls" }, h("button", {}, "Cancel"), h("button", { value: "delete", class: "primary danger" }, "Delete the job")),
      );
      this.element.append(dialog);
      dialog.showModal();
    });
  }
}
