// A job's checkpoints and its output folder. Neither is polled: on another host, a look may mean a copy.

import { badge, button, card, code, empty, fill, h, table } from "./dom.js";
import { bytes, clock, whole } from "./format.js";

export function filesTab(signal, job, address) {
  const parts = (address.get("path") ?? "").split("/").filter(Boolean);
  const link = (path, ...content) => h("a", { href: job.link({ tab: "files", path: path.join("/") }) }, content);
  const [checkpoints, place, files] = [h("div", {}, empty("Loading…")), h("p", { class: "path" }), h("div", {}, empty("Loading…"))];
  let state = null;

  function checkpointTable(found) {
    const rows = found.reverse().map((each, index) => [
      whole(each.step),
      [each.name && `${each.name} `, !index && badge("LATEST"), each.set_aside && badge("SET-ASIDE")],
      link(each.path.split("/").slice(-2), code(each.path.split("/").at(-1))),
      bytes(each.bytes),
    ]);
    return rows.length ? table([["Step", "narrow"], ["", "wide"], ["Folder", "minor"], ["Size", "number"]], rows) : empty("None has been written.");
  }

  function fileTable({ files: found, total }) {
    const rows = found.map((file) => [
      file.is_folder ? link([...parts, file.name], `${file.name}/`) : file.name,
      file.is_folder ? "–" : bytes(file.bytes),
      file.modified ? clock(file.modified, true) : "–",
    ]);
    if (!rows.length) return empty("There is nothing here.");
    const rest = total > rows.length && h("p", { class: "quiet" }, `The first ${whole(rows.length)} of ${whole(total)}.`);
    return [table([["Name", "prose wide"], ["Size", "number"], ["Modified", "number minor"]], rows), rest];
  }

  async function refresh() {
    const explain = (error) => empty(error.message);
    fill(checkpoints, await job.ask("checkpoints").then(checkpointTable, explain));
    if (!signal.aborted) fill(files, await job.ask("files", { path: parts.join("/") }).then(fileTable, explain));
  }

  return {
    element: h("div", {}, card("Checkpoints", button("Refresh", refresh, { class: "small corner" }), checkpoints), card("Output", place, files)),
    update(status) {
      fill(place, link([], status.output_dir), parts.map((part, index) => ["/", link(parts.slice(0, index + 1), part)]));
      if (state !== (state = status.status)) refresh();
    },
  };
}
