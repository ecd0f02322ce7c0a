import { get, getSlow, optional } from "../api.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import * as ui from "../components.js";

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
    ui.heading(f.workloadName(names), facts, ui.spanSwitcher(hours)),
    selectionStats(now, history),
    now.findings.groups.length > 0 && ui.card("Open findings", {}, ui.findingList(now.findings, now.at_ms)),
    historyCards(history, device),
    deviceCard(now, { withNode: true }),
    ui.columns(evidenceCard(now, { withNode: true }), ui.card("Reclaiming", {}, ui.unlessRefused(reclaim, reclaimability))),
  ];
}

function reclaimability({ summary, vetoes }) {
  const reasons = vetoes.filter(({ reason }) => !summary.includes(reason));
  return [h("p", null, summary), reasons.length > 0 && h("ul.steps", null, reasons.map(({ reason }) => h("li", null, reason)))];
}
