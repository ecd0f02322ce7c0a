import { controls, endSnooze, resetReclaimBreaker, snooze, undo } from "../actions.js";
import { LOG_LENGTH_MAX, get } from "../api.js";
import * as ui from "../components.js";
import * as f from "../format.js";

const MODES = {
  inform: "Idle workloads are told, never stopped",
  enforce: "Idle workloads that opted in are stopped",
};
const SAVINGS = [">GPUs", ">GPU-hours released", ">Saved"];

export async function reclaims(_, { at_ms: nowMs }) {
  const answer = await get("reclaims", { limit: LOG_LENGTH_MAX });
  const { cluster, mode, announced, stopped, snoozed, done, log } = answer;
  const dryRun = mode === "inform" && (await get("reclaims/dry-run", { limit: LOG_LENGTH_MAX }));
  const earlier = done.filter(({ id }) => !stopped.some((each) => each.id === id));
  const warnedRow = (r) => ({
    key: r.id,
    cells: [who(r), f.gpus(r.gpus), price(r), r.due_at_ms > nowMs ? `in ${f.duration(r.due_at_ms - nowMs)}` : "now"],
    controls: snooze(r.workload),
  });
  const stoppedRow = (r) => ({ key: r.id, cells: [who(r), stoppedAgo(r, nowMs), ...savings(r)], controls: undo(r) });
  const earlierRow = (r) => {
    const state = ui.twoLines(r.phase === "reclaimed" ? "ran again" : r.phase, r.brought_back_by && `by ${r.brought_back_by}`);
    return { key: r.id, cells: [who(r), state, stoppedAgo(r, nowMs), ...savings(r)] };
  };
  const snoozedRow = ({ workload, until_ms: untilMs, reason }) => ({
    key: f.workloadKey(workload),
    cells: [who({ cluster, workload }), untilMs ? ui.when(untilMs) : ui.sentences(reason)],
    controls: endSnooze(workload),
  });
  const about = (entry) => ({ ...entry, subject: entry.workload && ui.workloadAnchor(cluster, entry.workload) });
  return [
    ui.heading("Reclaims", [`Cluster ${cluster}`, answer.paused], controls(resetReclaimBreaker(answer))),
    headline(answer, dryRun, nowMs),
    dryRun && dryRunCard(dryRun, nowMs),
    listCard("Warned", ["Workload", ">GPUs", ">Price", ">Stops"], announced.map(warnedRow), "Any work on its GPUs cancels the stop."),
    listCard("Stopped", ["Workload", "Stopped", ...SAVINGS], stopped.map(stoppedRow),
      "Saved can be less than time × price, because a free GPU is still billed. It saves dollars only while its node is gone or other work uses it."),
    listCard("Snoozed", ["Workload", "Until"], snoozed.map(snoozedRow)),
    listCard("Started again", ["Workload", "State", "Stopped", ...SAVINGS], earlier.map(earlierRow)),
    ui.card("Reclaim log", {}, log.length ? ui.logTable("log", log, about, "Workload") : nothingYet()),
  ];
}

function listCard(title, names, rows, note) {
  const name = title.toLowerCase().replaceAll(" ", "-");
  return rows.length > 0 && ui.card(title, {}, ui.table(names, rows, { name }), note && ui.note(note));
}

const who = ({ cluster, workload, team }) =>
  ui.twoLines(ui.workloadAnchor(cluster, workload), ui.dotted(workload.kind, ui.teamAnchor(team)));
const price = ({ cost_usd_per_hour: usd, unpriced_gpus }) => (usd != null && unpriced_gpus ? "at least " : "") + f.hourly(usd);
const stoppedAgo = (reclaim, nowMs) => ui.ago(reclaim.reclaimed_at_ms ?? reclaim.announced_at_ms, nowMs);
const savings = (reclaim) => [f.gpus(reclaim.gpus), f.number(reclaim.released_gpu_hours, 1), f.cents(reclaim.saved_usd)];

function headline({ mode, breaker, announced }, dryRun, nowMs) {
  const modeStat = ui.stat("Mode", mode, MODES[mode]);
  if (dryRun) return ui.stats(modeStat, dryRunStat("Would have stopped", dryRun.opted_in), dryRunStat("More, if all opted in", dryRun.not_opted_in));
  const room = `${breaker.reclaimed} of ${f.counted(breaker.limit, "reclaim")} in ${f.duration(breaker.window_seconds * 1000)}`;
  return ui.stats(modeStat, ui.stat("Warned", f.number(announced.length), "Waiting out the grace"), ui.breakerStat(breaker.tripped_at_ms, nowMs, room));
}

function dryRunStat(label, { reclaims: count, regrets, cost_usd: usd, gpu_hours: hours }) {
  const held = usd == null ? `${f.number(hours, 1)} GPU-hours` : f.cents(usd);
  return ui.stat(label, f.number(count), count > 0 && `${held} held unused since; ${f.number(regrets)} worked again`);
}

function dryRunCard({ reclaims: found }, nowMs) {
  const row = (r) => ({
    cells: [
      who(r),
      r.opted_in ? "yes" : "no",
      ui.ago(r.reclaimed_at_ms, nowMs),
      r.worked_at_ms && ui.ago(r.worked_at_ms, nowMs),
      f.gpus(r.gpus),
      price(r),
      f.cents(r.cost_usd),
    ],
  });
  const names = ["Workload", "Opted in", "Would have stopped", "Worked again", ">GPUs", ">Price", ">Held unused since"];
  const note =
    "Nothing was stopped. One that worked again would have been a mistake. The dollars cover only the time that this server " +
    "watched, and are the most that could have been saved, because a free GPU is still billed.";
  return listCard("Dry run", names, found.map(row), note) || ui.card("Dry run", {}, ui.empty("No workload would have been stopped yet."));
}

const nothingYet = () =>
  ui.empty("Nothing yet. Stopping a workload needs ", ui.code('reclaim.mode = "enforce"'), " and its label ",
    ui.code("gpuwarden.io/reapable=true"), ".");
