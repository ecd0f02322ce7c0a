// Lists of incidents, for the pages that show some.

import { get, optional } from "./api.js";
import * as ui from "./components.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { incidentLink, pageLink } from "./links.js";
import { session } from "./session.js";

const LEADING_MAX = 3;
const COLUMNS = ["Incident", "Node", "State", "Began", "Workloads", ">Lasted", ">GPUs", ">At its peak", ">Lost"];

export const isOpen = (incident) => incident.resolved_at_ms == null;

/** A straggler slows a job and stops nothing, so it has no GPUs or dollars of its own. */
export const isStraggler = (incident) => incident.cause === "straggler";

export const causeName = ({ cause }) =>
  f.words(cause).replace(/\b(ecc|xid)\b|^./g, (part) => part.toUpperCase()).replace(/pcie/i, "PCIe").replace(/nvlink/i, "NVLink");

export const lasted = (incident) => ui.since(incident.since_ms, incident.resolved_at_ms ?? session.server.at_ms);

export const stateBadge = (incident) =>
  h(`span.badge.severity-${isOpen(incident) ? incident.severity : "info"}`, null, isOpen(incident) ? "open" : "resolved");

/** Return a card with the latest open incidents, or null if there are none. */
export async function openIncidents() {
  const { incidents, omitted } = await optional(get("incidents", { state: "open", limit: LEADING_MAX }));
  if (!incidents?.length) return null;
  const item = (incident) => {
    const facts = [["open for ", lasted(incident)], incident.cost_usd != null && h("b", null, `${f.cents(incident.cost_usd)} lost`)];
    const summary = h("a", { href: incidentLink(incident.id) }, ui.sentences(incident.summary));
    return h("li", { key: incident.id }, ui.severityBadge(incident.severity), h("div", null, summary, ui.facts(facts)));
  };
  const all = omitted ? `All ${f.number(incidents.length + omitted)} open incidents` : "All incidents";
  const aside = h("a", { href: pageLink("incidents", { state: omitted ? "open" : "" }) }, all);
  return ui.card("Open incidents", { aside }, h("ul.items", null, incidents.map(item)));
}

/** Return a table of the incidents that match `filter`, or null if none does. */
export async function incidentTable(filter, paging = { parameter: "incidents-offset", size: 10 }) {
  const load = async (page) => {
    const { incidents, omitted } = await get("incidents", { ...filter, ...page });
    return { rows: incidents.map(row), omitted };
  };
  const asked = ui.askedPage(paging);
  const { rows, omitted } = await load(asked);
  return rows.length || asked.offset ? ui.table(COLUMNS, rows, { name: "incidents", load, omitted, ...paging }) : null;
}

function row(incident) {
  const { id, cluster, node, repeats, workloads = [] } = incident;
  const loss = [f.gpus(incident.gpus ?? 0), f.hourly(incident.cost_usd_per_hour), f.cents(incident.cost_usd)];
  const others = workloads.length > 1 && `and ${f.number(workloads.length - 1)} more`;
  return {
    key: id,
    cells: [
      ui.twoLines(h("a", { href: incidentLink(id) }, causeName(incident)), repeats > 0 && `${f.number(repeats)} earlier on this node`),
      ui.nodeAnchor(cluster, node),
      stateBadge(incident),
      ui.when(incident.since_ms),
      workloads[0] && ui.twoLines(ui.workloadAnchor(cluster, workloads[0].workload), others),
      lasted(incident),
      ...(isStraggler(incident) ? [null, null, null] : loss),
    ],
  };
}
