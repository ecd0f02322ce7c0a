import { get } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import * as ui from "../components.js";

const MODES = {
  inform: "Idle workloads are told, never stopped",
  enforce: "Idle workloads that opted in are stopped",
};
const ACTION_SEVERITIES = { announced: "notice", reclaimed: "notice", reverted: "warning", breaker_tripped: "warning" };

export async function reclaims(_, { at_ms: nowMs }) {
  const answer = await get("reclaims");
  const { cluster, announced, stopped, done, log } = answer;
  const restarted = done.filter((r) => r.phase !== "reclaimed");
  const columns = ["Workload", "State", "When", ">GPUs", ">GPU-hours released", ">Saved"];
  const who = ({ workload, team }) =>
    ui.twoLines(ui.workloadAnchor(cluster, workload), [workload.kind, team].filter(Boolean).join(" · "));
  const waiting = (r) => ({
    key: r.id,
    cells: [who(r), gpus(r), cost(r), r.due_at_ms > nowMs ? `in ${f.duration(r.due_at_ms - nowMs)}` : "now"],
  });
  const past = (r) => ({
    key: r.id,
    cells: [
      who(r),
      ui.twoLines(r.phase, r.brought_back_by && `by ${r.brought_back_by}`),
      ui.ago(r.reclaimed_at_ms ?? r.announced_at_ms, nowMs),
      gpus(r),
      f.number(r.released_gpu_hours, 1),
      f.cents(r.saved_usd),
    ],
  });
  return [
    ui.heading("Reclaims", [`Cluster ${cluster}`, answer.paused]),
    headline(answer, nowMs),
    announced.length > 0 &&
      ui.card(
        "Warned",
        {},
        ui.table(["Workload", ">GPUs", ">Cost", ">Stops"], announced.map(waiting)),
        ui.note("Any work on its GPUs cancels the stop, and ", ui.code("gpuwarden reclaim snooze"), " postpones it."),
      ),
    stopped.length > 0 &&
      ui.card(
        "Stopped",
        {},
        ui.table(columns, stopped.map(past)),
        ui.note("A free GPU is still billed: it saves dollars only while its node is gone or other work uses it. ",
          ui.code("gpuwarden reclaim undo"), " restores a workload's spec."),
      ),
    restarted.length > 0 && ui.card("Started again", {}, ui.table(columns, restarted.map(past))),
    ui.card("Reclaim log", {}, log.length ? logTable(cluster, log) : nothingYet()),
  ];
}

const gpus = (reclaim) => String(Number(reclaim.gpus.toFixed(2)));
const cost = ({ cost_usd_per_hour: usd, unpriced_gpus }) => (usd != null && unpriced_gpus ? "at least " : "") + f.hourly(usd);

function headline({ mode, breaker, announced }, nowMs) {
  const tripped = breaker.tripped_at_ms != null;
  const room = `${breaker.reclaimed} of ${breaker.limit} reclaims in ${f.duration(breaker.window_seconds * 1000)}`;
  const remedy = tripped && [ui.ago(breaker.tripped_at_ms, nowMs), "; run ", ui.code("gpuwarden reclaim reset-breaker")];
  return ui.stats(
    ui.stat("Mode", mode, MODES[mode]),
    ui.stat("Warned", f.number(announced.length), "Waiting out the grace"),
    ui.stat("Breaker", tripped ? "tripped" : "armed", remedy || room, { alarming: tripped }),
  );
}

function logTable(cluster, log) {
  const row = ({ at_ms, action, reason, workload, by }) => ({
    cells: [
      h("span.beside", null, f.moment(at_ms)),
      h(`span.badge.severity-${ACTION_SEVERITIES[action] ?? "info"}`, null, f.words(action)),
      workload && ui.workloadAnchor(cluster, workload),
      ui.twoLines(reason, by && `by ${by}`),
    ],
  });
  return ui.table(["When", "Action", "Workload", "Why"], log.map(row));
}

const nothingYet = () =>
  ui.empty("Nothing yet. Stopping a workload needs ", ui.code('reclaim.mode = "enforce"'), " and its label ",
    ui.code("gpuwarden.io/reapable=true"), ".");
