import { get, getSlow, optional } from "../api.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import * as p from "../parts.js";

export async function workload({ cluster, namespace = "", kind, name, hours = 6, device }) {
  const names = { cluster, namespace, kind, name };
  const [now, history, reclaim] = await Promise.all([
    get("workload", names),
    getSlow("history/workload", { ...names, hours }),
    optional(get("reclaims/workload", { cluster, workload: `${namespace}/${kind}/${name}` })),
  ]);
  const holdings = now.devices.flatMap(({ device: { holdings: all = [] } }) => all);
  const own = holdings.find((holding) => holding.workload.name === name);
  const facts = [
    `${kind}${cluster ? ` in ${cluster}` : ""}`,
    own?.team && `team ${own.team}`,
    own?.holder.user && `user ${own.holder.user}`,
    own?.holder.job_name,
    [...new Set(now.devices.map((each) => each.device.model))].join(", "),
  ];
  return [
    p.heading(f.workloadName(names), facts, p.spanSwitcher(hours)),
    selectionStats(now, history),
    now.findings.groups.length > 0 && p.card("Open findings", {}, p.findingList(now.findings, now.at_ms)),
    historyCards(history, device),
    deviceCard(now, { withNode: true }),
    p.columns(evidenceCard(now, { withNode: true }), p.card("Reclaiming", {}, p.unlessRefused(reclaim, reclaimability))),
  ];
}

function reclaimability({ summary, vetoes }) {
  const reasons = vetoes.filter(({ reason }) => !summary.includes(reason));
  return [h("p", null, summary), reasons.length > 0 && h("ul.steps", null, reasons.map(({ reason }) => h("li", null, reason)))];
}
