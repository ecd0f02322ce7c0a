import { get, getSlow, optional } from "../api.js";
import { deviceCard, evidenceCard, historyCards, selectionStats } from "../devices.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { JOBS_PER_PAGE, chosenJob, jobCards, jobList } from "../jobs.js";
import { pageLink } from "../links.js";
import * as ui from "../components.js";

const HOUR_MS = 3_600_000;
const MARGIN_MS = 600_000;

export async function workload({ cluster, namespace = "", kind, name, hours = 6, device, job: jobKey, offset = 0 }) {
  const names = { cluster, namespace, kind, name };
  const now = await get("workload", names);
  if (!now.known) return noSuchWorkload(names);
  const holdsGpus = now.devices.length > 0;
  const [past, reclaim] = await Promise.all([
    getSlow("history/jobs", { ...names, running: !holdsGpus, offset, limit: JOBS_PER_PAGE }),
    optional(get("reclaims/workload", { cluster, workload: `${namespace}/${kind}/${name}` })),
  ]);
  const job = (jobKey || !holdsGpus) && chosenJob(past, jobKey);
  const history = await getSlow("history/workload", { ...names, ...(job ? whileItRan(job) : { hours }) });
  const holdings = now.devices.flatMap(({ device: { holdings: all = [] } }) => all);
  const own = job || holdings.find((holding) => holding.workload.name === name);
  const facts = [
    `${kind}${cluster ? ` in ${cluster}` : ""}`,
    own?.team && `team ${own.team}`,
    own?.holder.user && `user ${own.holder.user}`,
    own?.holder.job_name,
    [...new Set(now.devices.map((each) => each.device.model))].join(", "),
    !holdsGpus && "holds no GPU now",
  ];
  const reclaiming = (!job || reclaim.reclaim) && ui.card("Reclaiming", {}, ui.unlessRefused(reclaim, reclaimability));
  return [
    ui.heading(f.workloadName(names), facts, !job && ui.spanSwitcher(hours)),
    job ? jobCards(job) : selectionStats(now, history),
    now.findings.groups.length > 0 && ui.card("Open findings", {}, ui.findingList(now.findings, now.at_ms)),
    historyCards(history, device),
    job ? reclaiming : [deviceCard(now, { withNode: true }), ui.columns(evidenceCard(now, { withNode: true }), reclaiming)],
    past.count > (job ? 1 : 0) && jobList(past, offset),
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

function reclaimability({ summary, vetoes }) {
  const reasons = vetoes.filter(({ reason }) => !summary.includes(reason));
  return [h("p", null, summary), reasons.length > 0 && h("ul.steps", null, reasons.map(({ reason }) => h("li", null, reason)))];
}
