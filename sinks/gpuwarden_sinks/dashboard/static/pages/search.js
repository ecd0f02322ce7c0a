import { get } from "../api.js";
import { h } from "../dom.js";
import { served } from "../links.js";
import * as p from "../parts.js";

export async function search({ q = "" }) {
  const { hits, more } = await get("search", { q });
  const item = ({ kind, name, detail, page }) =>
    h("li", { key: `${page} ${name}` }, h("span.badge", null, kind), h("p", null, h("a", { href: served(page) }, name), " ", h("span.second", null, detail)));
  const none = q ? "No node, workload, pod, job, user, team or GPU has that in its name now." : "Type a name above.";
  return [
    p.heading(q ? `Search: ${q}` : "Search"),
    p.card("Matches", {}, hits.length ? h("ul.items", null, hits.map(item)) : p.empty(none), more && p.note("There are more. Type more of the name.")),
  ];
}
