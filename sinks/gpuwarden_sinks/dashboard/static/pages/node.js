import { controls } from "../actions.js";
import { get, getSlow, optional } from "../api.js";
import * as ui from "../components.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import { openFindingsCard } from "../findings.js";
import * as f from "../format.js";
import { incidentTable } from "../incidents.js";
import { askedPeriod, periodSwitcher } from "../period.js";
import { quarantineCard, quarantineStatus } from "../quarantine.js";
import { nodeTarget, silenceControl, silenceNote } from "../silencing.js";
import { insightList } from "./insights.js";

export async function node({ cluster, node: name, device }, { at_ms: nowMs }) {
  const period = askedPeriod(6);
  const [now, history, insights, quarantined, incidents] = await Promise.all([
    optional(get("node", { cluster, node: name })),
    getSlow("history/node", { cluster, node: name, ...period }),
    getSlow("insights", { cluster, node: name, ...period, limit: 3 }),
    quarantineStatus(),
    name && incidentTable({ cluster, subject: name }),
  ]);
  const quarantine = quarantineCard(quarantined, cluster, name);
  const incidentCard = incidents && ui.card("Incidents", {}, incidents);
  if (now.error) {
    const past = history.devices?.length > 0 && historyCards(history, device);
    return [ui.heading(name || "Node", [], periodSwitcher(period, nowMs)), ui.empty(now.error), quarantine, past, incidentCard];
  }
  const target = nodeTarget(cluster ?? now.devices[0]?.cluster, name);
  const tools = [ui.sourcePill(now.source), controls(silenceControl(target)), periodSwitcher(period, nowMs)];
  return [
    ui.heading(name, [...facts(cluster, now), silenceNote(target)], tools),
    !now.silent && selectionStats(now, history),
    quarantine,
    openFindingsCard(now),
    historyCards(history, device),
    deviceCard(now, { withNode: false }),
    incidentCard,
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
