// The list of findings, each with what can be done about it.

import { acknowledgeFinding, controls, resetReclaimBreaker, snooze, undo, wasAcknowledged } from "./actions.js";
import * as ui from "./components.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { served } from "./links.js";
import { session } from "./session.js";
import { nodeTarget, silenceControl, silenceNote, workloadTarget } from "./silencing.js";

const ABOUT_HARDWARE = ["health", "telemetry_fault", "node_silent", "node_unclaimed"];
const DURATION = String.raw`\d+ (?:d|h|min|s)(?: \d+ (?:h|min))?\b`;
const LASTED = new RegExp(`(?<=(?:idle|work|busy|readings|answered|sample|holder|waited)(?: for)? )${DURATION}`);
const IDLE_WHEN_WARNED = new RegExp(` for over ${DURATION}`);

/** A reclaim's warning says how long the workload had been idle when it was warned. */
export const withoutIdleTime = (warning) => warning.replace(IDLE_WHEN_WARNED, "");

/** A summary says how long its condition had lasted when it was written. Say how long it is now. */
function currentSummary({ summary, since_ms: sinceMs, resolved_at_ms: resolvedAtMs }, nowMs) {
  const text = withoutIdleTime(summary).replace(LASTED, f.duration((resolvedAtMs ?? nowMs) - sinceMs));
  return ui.sentences(resolvedAtMs == null ? text : f.pastTense(text));
}

export function findingList({ groups }, nowMs, whenEmpty) {
  const current = groups.filter(({ finding }) => finding.resolved_at_ms != null || !wasAcknowledged(finding));
  return current.length ? h("ul.items", null, current.map((group) => item(group, nowMs))) : ui.empty(whenEmpty);
}

/** Return the open findings of a node or workload, if it has any. */
export function openFindingsCard({ findings, at_ms: nowMs }) {
  const paging = { parameter: "findings-offset", size: 10 };
  const { items, omitted } = ui.shownPart(findings.groups, paging);
  const list = [findingList({ groups: items }, nowMs), ui.pager(items.length, omitted, paging), ui.more(findings.omitted, "group")];
  return findings.groups.length > 0 && ui.card("Open findings", {}, list);
}

function item({ finding, kinds, devices, cost_usd_per_hour: cost, page }, nowMs) {
  const resolved = finding.resolved_at_ms != null;
  const target = !resolved && silenceTarget(finding);
  const facts = [
    kinds.map(f.words).join(", "),
    devices > 1 && h("b", null, `${f.number(devices)} devices${cost == null ? "" : `, ${f.hourly(cost)} in all`}`),
    finding.team && ["team ", ui.teamAnchor(finding.team)],
    ["since ", ui.when(finding.since_ms)],
    resolved && ["resolved ", ui.ago(finding.resolved_at_ms, nowMs)],
    finding.acknowledged_by && `acknowledged by ${finding.acknowledged_by}`,
    target && silenceNote(target),
  ];
  return h(
    "li",
    { key: finding.id },
    ui.severityBadge(resolved ? "resolved" : finding.severity),
    h("div", null, h("a", { href: served(page) }, currentSummary(finding, nowMs)), ui.facts(facts)),
    !resolved && controls(acknowledgeFinding(finding), reclaimControl(finding), target && silenceControl(target)),
  );
}

function silenceTarget({ kind, cluster, node, workload, team }) {
  // No silence mutes the notices about a reclaim.
  if (kind === "reclaim") return null;
  const aboutWorkload = workload && workload.kind !== "Unknown" && !ABOUT_HARDWARE.includes(kind);
  return aboutWorkload ? workloadTarget(cluster, workload, team) : node && nodeTarget(cluster, node);
}

/** A finding follows a reclaim some seconds late, so what can be done comes from the reclaims. */
function reclaimControl({ kind, cluster, workload }) {
  const { reclaims } = session;
  if (kind !== "reclaim" || reclaims?.cluster !== cluster) return null;
  if (!workload) return resetReclaimBreaker(reclaims);
  const isIt = (reclaim) => f.workloadKey(reclaim.workload) === f.workloadKey(workload);
  return reclaims.announced.some(isIt) ? snooze(workload) : reclaims.stopped.filter(isIt).map(undo);
}
