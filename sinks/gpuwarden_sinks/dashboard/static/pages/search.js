import { get } from "../api.js";
import { h } from "../dom.js";
import { served } from "../links.js";
import * as ui from "../components.js";

export async function search({ q = "" }) {
  const { hits, more } = await get("search", { q });
  const item = ({ kind, name, detail, page }) =>
    h("li", { key: `${page} ${name}` }, h("span.badge", null, kind), h("p", null, h("a", { href: served(page) }, name), " ", h("span.second", null, detail)));
  const none = q ? "No node, workload, pod, job, user, team or GPU has that in its name now." : "Type a name above.";
  return [
    ui.heading(q ? `Search: ${q}` : "Search"),
    ui.card("Matches", {}, hits.length ? h("ul.items", null, hits.map(item)) : ui.empty(none), more && ui.note("There are more. Type more of the name.")),
  ];
}
