import { get, getSlow, optional } from "../api.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import * as f from "../format.js";
import * as p from "../parts.js";
import { insightList } from "./insights.js";

export async function node({ cluster, node: name, hours = 6, device }) {
  const [now, history, insights] = await Promise.all([
    optional(get("node", { cluster, node: name })),
    getSlow("history/node", { cluster, node: name, hours }),
    getSlow("insights", { cluster, node: name, hours, limit: 3 }),
  ]);
  if (now.error) {
    const past = history.devices?.length > 0 && historyCards(history, device);
    return [p.heading(name || "Node", [], p.spanSwitcher(hours)), p.empty(now.error), past];
  }
  const findings = p.findingList(now.findings, now.at_ms, "Nothing needs attention.");
  return [
    p.heading(name, facts(cluster, now), p.sourcePill(now.source), p.spanSwitcher(hours)),
    !now.silent && selectionStats(now, history),
    now.findings.groups.length > 0 && p.card("Open findings", {}, findings, ackHint(now)),
    historyCards(history, device),
    deviceCard(now, { withNode: false }),
    p.columns(evidenceCard(now, { withNode: false }), p.card("Insights", {}, p.unlessRefused(insights, insightList))),
  ];
}

function facts(cluster, { devices, facts: known, silent, sampled_at_ms, at_ms }) {
  const gpus = new Set(devices.map(({ device }) => device.uuid)).size;
  const models = [...new Set(devices.map(({ device }) => device.model).filter(Boolean))].join(", ");
  return [
    `Node${cluster ? ` in ${cluster}` : ""}`,
    models ? `${gpus} × ${models}` : f.counted(gpus, "GPU"),
    known?.price_usd_per_hour && `${f.hourly(known.price_usd_per_hour)} (${known.price_source})`,
    known?.removed && "removed",
    known?.cordoned && "cordoned",
    known?.ready === false && "not ready",
    sampled_at_ms && [silent ? "silent, last seen " : "sampled ", p.ago(sampled_at_ms, at_ms)],
  ];
}

function ackHint({ devices }) {
  if (!devices.some(({ device }) => device.health === "CRIT")) return null;
  return p.note("CRIT stays until a reset clears the evidence, or someone runs ", p.code("gpuwarden ack NODE:INDEX"), ".");
}
