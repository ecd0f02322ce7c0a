// Jobs and pods that have ended: one in full, and a list of them all.

import { Refused } from "./api.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { changed } from "./links.js";
import * as ui from "./components.js";

export const JOB_PAGING = { size: 20 };
const SEVERITIES = { failed: "warning", out_of_memory: "warning" };

const keyOf = ({ holder }) => `${holder.name}/${holder.uid ?? ""}`;

export const chosenJob = ({ jobs = [] }, key) => jobs.find((job) => keyOf(job) === key) ?? jobs[0];

const resultBadge = ({ result }) =>
  h(`span.badge.severity-${SEVERITIES[result] ?? "info"}`, null, result ? f.words(result) : "no outcome recorded");

const lasted = ({ duration_ms: ms }) => (ms == null ? f.MISSING : f.duration(ms));

const money = (job, usd) => (job.devices.length ? f.cents(usd) : f.MISSING);

export function jobCards(job) {
  const { holder, total } = job;
  const gpus = job.devices.length + job.devices_omitted;
  const row = (device) => ({
    cells: [
      ui.nodeAnchor(job.cluster, device.node),
      ui.twoLines(f.deviceName(device), f.shortModel(device.model)),
      ui.meter(device.activity_ratio, f.ratio(device.activity_ratio)),
      device.memory_peak_mib == null ? null : ui.meter(
        device.memory_total_mib ? device.memory_peak_mib / device.memory_total_mib : null,
        `${f.gib(device.memory_peak_mib)} / ${f.gib(device.memory_total_mib)} GiB`,
        "teal",
      ),
    ],
  });
  return [
    ui.stats(
      ui.stat("Result", job.result ? f.words(job.result) : "unknown", `${job.result ? "at" : "no outcome recorded; last seen"} ${f.moment(job.ended_at_ms)}`),
      ui.stat("Duration", lasted(job), gpus ? `on ${f.counted(gpus, "GPU")}` : "no readings"),
      ui.stat("Cost", money(job, total.cost_usd), gpus > 0 && `${f.number(total.gpu_hours, 1)} GPU-hours of this ${holder.kind}`),
      ui.stat("Wasted", money(job, total.waste_cost_usd), f.byCause(total.waste_by_cause, f.wasted)),
    ),
    ui.card(
      `Ended ${holder.kind} ${holder.name}`,
      { aside: holder.user && `user ${holder.user}` },
      h("p.advice", null, job.advice),
      job.devices.length > 0 && ui.table(["Node", "Device", "Mean activity", "Peak memory"], job.devices.map(row), { name: "job-devices" }),
      ui.more(job.devices_omitted, "device"),
      job.partial && ui.note("Its last few minutes are not in history yet."),
    ),
  ];
}

export function jobList({ jobs, omitted, count, total }, loadJobs) {
  const row = (job) => ({
    key: keyOf(job),
    cells: [
      h("a", { href: changed({ job: keyOf(job) }) }, job.holder.name),
      ui.when(job.ended_at_ms),
      resultBadge(job),
      lasted(job),
      money(job, job.total.cost_usd),
      money(job, job.total.waste_cost_usd),
    ],
  });
  const load = async (page) => {
    const found = await loadJobs(page);
    if (found.error) throw new Refused(found.error);
    return { rows: found.jobs.map(row), omitted: found.omitted };
  };
  return ui.card(
    "Ended jobs",
    { aside: `${f.counted(count, "job")} cost ${f.cents(total.cost_usd)} and wasted ${f.cents(total.waste_cost_usd)}` },
    ui.table(["Name", "Ended", "Result", ">Duration", ">Cost", ">Wasted"], jobs.map(row), { name: "jobs", load, omitted, ...JOB_PAGING }),
  );
}
