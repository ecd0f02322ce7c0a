import { controls, endSnooze, snooze, undo } from "../actions.js";
import { get, getSlow, optional } from "../api.js";
import { DEVICE_PAGING, deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import { h } from "../dom.js";
import { openFindingsCard, withoutIdleTime } from "../findings.js";
import * as f from "../format.js";
import { incidentTable } from "../incidents.js";
import { JOB_PAGING, chosenJob, jobCards, jobList } from "../jobs.js";
import { pageLink } from "../links.js";
import { askedPeriod, periodSwitcher } from "../period.js";
import { silenceControl, silenceNote, workloadTarget } from "../silencing.js";
import * as ui from "../components.js";

const HOUR_MS = 3_600_000;
const MARGIN_MS = 600_000;

export async function workload({ cluster, namespace = "", kind, name, device, job: jobKey }, { at_ms: nowMs }) {
  const period = askedPeriod(6);
  const names = { cluster, namespace, kind, name };
  const loadDevices = ({ offset }) => get("workload", { ...names, offset });
  const asked = ui.askedPage(DEVICE_PAGING);
  const now = await loadDevices(asked);
  if (!now.known) return noSuchWorkload(names);
  const holdsGpus = now.devices.length > 0 || asked.offset > 0;
  const loadJobs = (page) => getSlow("history/jobs", { ...names, running: !holdsGpus, ...page });
  const [past, reclaim, incidents] = await Promise.all([
    loadJobs(ui.askedPage(JOB_PAGING)),
    optional(get("reclaims/workload", { cluster, workload: f.workloadKey(names) })),
    incidentTable({ cluster, subject: f.workloadKey(names) }),
  ]);
  const job = (jobKey || !holdsGpus) && chosenJob(past, jobKey);
  const history = await getSlow("history/workload", { ...names, ...(job ? whileItRan(job) : period) });
  const holdings = now.devices.flatMap(({ device: { holdings: all = [] } }) => all);
  const own = job || holdings.find((holding) => holding.workload.name === name);
  const target = workloadTarget(cluster, names, own?.team);
  const facts = [
    `${kind}${cluster ? ` in ${cluster}` : ""}`,
    own?.team && ["team ", ui.teamAnchor(own.team)],
    own?.holder.user && `user ${own.holder.user}`,
    own?.holder.job_name,
    [...new Set(now.devices.map((each) => each.device.model))].join(", "),
    !holdsGpus && "holds no GPU now",
    silenceNote(target),
  ];
  const reclaiming = (!job || reclaim.reclaim) && ui.card("Reclaiming", {}, ui.unlessRefused(reclaim, () => reclaimability(names, reclaim)));
  return [
    ui.heading(f.workloadName(names), facts, controls(kind !== "Unknown" && silenceControl(target)), !job && periodSwitcher(period, nowMs)),
    reclaim.stopped && reclaiming,
    job ? jobCards(job) : selectionStats(now, history),
    openFindingsCard(now),
    historyCards(history, device),
    !job && deviceCard(now, { withNode: true, loadDevices }),
    ui.columns(!job && evidenceCard(now, { withNode: true }), !reclaim.stopped && reclaiming),
    incidents && ui.card("Incidents", {}, incidents),
    past.count > (job ? 1 : 0) && jobList(past, loadJobs),
  ];
}

const whileItRan = (job) => ({
  until_ms: job.ended_at_ms + MARGIN_MS,
  hours: (job.duration_ms + 2 * MARGIN_MS) / HOUR_MS,
});

function noSuchWorkload(names) {
  const search = h("a", { href: pageLink("search", { q: names.name }) }, "Search for that name");
  const cause = `No ${names.kind} called ${f.workloadName(names)} holds a GPU, waits for one or is in history. `;
  return [ui.heading("No such workload"), ui.empty(cause, search)];
}

function reclaimability(names, { summary, vetoes, reclaim, stopped, can_snooze: canSnooze }) {
  const reasons = stopped ? [] : vetoes.filter(({ reason }) => !summary.includes(reason));
  const snoozed = vetoes.some(({ code }) => code === "snoozed");
  return [
    h("p", null, ui.sentences(withoutIdleTime(summary))),
    reasons.length > 0 && h("ul.steps", null, reasons.map(({ reason }) => h("li", null, ui.sentences(reason)))),
    controls(stopped ? undo(reclaim) : canSnooze && [snooze(names), snoozed && endSnooze(names)]),
  ];
}
