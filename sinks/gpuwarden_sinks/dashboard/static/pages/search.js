import { get } from "../api.js";
import { h } from "../dom.js";
import { served } from "../links.js";
import * as ui from "../components.js";

export async function search({ q = "" }) {
  const { hits, omitted, history_missing: historyMissing } = await get("search", { q, ...ui.askedPage() });
  const item = ({ kind, name, detail, page, ended }) =>
    h("li", { key: `${page} ${name}` }, h("span.badge", null, ended ? "ended" : kind), h("p", null, h("a", { href: served(page) }, name), " ", h("span.second", null, detail)));
  const none = q ? "No node, workload, pod, job, user, team or GPU has that in its name." : "Type a name above.";
  return [
    ui.heading(q ? `Search: ${q}` : "Search"),
    ui.card(
      "Matches",
      {},
      hits.length ? h("ul.items", null, hits.map(item)) : !ui.askedPage().offset && ui.empty(none),
      ui.pager(hits.length, omitted),
      historyMissing && ui.note("History did not answer, so workloads that have ended are not listed."),
    ),
  ];
}
