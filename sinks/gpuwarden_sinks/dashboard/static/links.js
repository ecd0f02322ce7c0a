// Addresses of pages. All that a page shows is in its address, so every link can be shared.

import { query } from "./api.js";
import { h } from "./dom.js";

export const pageLink = (page, parameters = {}) => `#/${page}${query(parameters)}`;

export const nodeLink = (cluster, node) => pageLink("node", { cluster, node });

export const workloadLink = (cluster, { namespace, kind, name }) =>
  pageLink("workload", { cluster, namespace, kind, name });

export const teamLink = (team, period = {}) => pageLink("team", { team, ...period });

export const incidentLink = (id) => pageLink("incident", { id });

/** Return the link for a `page` field of the API. */
export const served = (page) => `#${page.split("#")[1] ?? "/"}`;

export function currentRoute() {
  const [, page, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page, parameters: Object.fromEntries(new URLSearchParams(search)) };
}

/** Return this page's address with some parameters changed. */
export function changed(parameters) {
  const route = currentRoute();
  return pageLink(route.page, { ...route.parameters, ...parameters });
}

/** Return a link that changes some parameters. It keeps a change that is still loading. */
export function changeAnchor(parameters, text, properties = {}) {
  const onclick = ({ currentTarget }) => currentTarget.setAttribute("href", changed(parameters));
  return h("a", { href: changed(parameters), onclick, ...properties }, text);
}
