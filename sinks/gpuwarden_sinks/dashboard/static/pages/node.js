import { get, getSlow, optional } from "../api.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import * as f from "../format.js";
import * as ui from "../components.js";
import { insightList } from "./insights.js";

export async function node({ cluster, node: name, hours = 6, device }) {
  const [now, history, insights] = await Promise.all([
    optional(get("node", { cluster, node: name })),
    getSlow("history/node", { cluster, node: name, hours }),
    getSlow("insights", { cluster, node: name, hours, limit: 3 }),
  ]);
  if (now.error) {
    const past = history.devices?.length > 0 && historyCards(history, device);
    return [ui.heading(name || "Node", [], ui.spanSwitcher(hours)), ui.empty(now.error), past];
  }
  const findings = ui.findingList(now.findings, now.at_ms, "Nothing needs attention.");
  return [
    ui.heading(name, facts(cluster, now), ui.sourcePill(now.source), ui.spanSwitcher(hours)),
    !now.silent && selectionStats(now, history),
    now.findings.groups.length > 0 && ui.card("Open findings", {}, findings, ackHint(now)),
    historyCards(history, device),
    deviceCard(now, { withNode: false }),
    ui.columns(evidenceCard(now, { withNode: false }), ui.card("Insights", {}, ui.unlessRefused(insights, insightList))),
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
    sampled_at_ms && [silent ? "silent, last seen " : "sampled ", ui.ago(sampled_at_ms, at_ms)],
  ];
}

function ackHint({ devices }) {
  if (!devices.some(({ device }) => device.health === "CRIT")) return null;
  return ui.note("CRIT stays until a reset clears the evidence, or someone runs ", ui.code("gpuwarden ack NODE:INDEX"), ".");
}
