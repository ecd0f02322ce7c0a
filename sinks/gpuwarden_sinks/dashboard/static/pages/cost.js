import { getSlow } from "../api.js";
import * as f from "../format.js";
import * as ui from "../components.js";

const GROUPINGS = { team: "Team", namespace: "Namespace", workload: "Workload", model: "Model" };

export async function cost({ by = "namespace", hours = 24 }) {
  const report = await getSlow("cost", { by, hours });
  const span = report.period?.covered_ms > 0 && `From ${f.covered(report.period)} of history`;
  return [
    ui.heading("Cost", [span], ui.switcher("Group by", "by", by, Object.entries(GROUPINGS)), ui.spanSwitcher(hours)),
    ui.unlessRefused(report, () =>
      report.total ? [headline(report), breakdown(report)] : ui.empty("Nothing is recorded in this period yet."),
    ),
  ];
}

function headline({ total, previous_total: before, previous_period: earlier }) {
  const compared = (name) =>
    before ? `${f.cents(before[name])} in the ${f.covered(earlier)} before` : "No earlier history";
  const unpriced = total.unpriced_gpu_hours ? `, ${f.number(total.unpriced_gpu_hours, 1)} unpriced` : "";
  const reclaimed = total.released_gpu_hours != null;
  return ui.stats(
    ui.stat("Wasted", f.cents(total.idle_cost_usd), compared("idle_cost_usd"), { alarming: total.idle_gpu_hours > 0 }),
    ui.stat("Spent", f.cents(total.cost_usd), compared("cost_usd")),
    ui.stat("Idle", f.number(total.idle_gpu_hours, 1), `of ${f.number(total.gpu_hours, 1)}${unpriced}`, { unit: "GPU-hours" }),
    ui.stat(
      "Verified savings",
      reclaimed ? f.cents(total.saved_usd) : f.MISSING,
      reclaimed ? `${f.number(total.released_gpu_hours, 1)} GPU-hours released` : "Nothing was reclaimed",
    ),
  );
}

function breakdown({ by, rows, omitted, previous_total: compared }) {
  const row = ({ name, free, cluster, workload, current: now, previous }) => {
    const share = now?.gpu_hours && !free ? now.idle_gpu_hours / now.gpu_hours : null;
    return {
      key: `${cluster}/${name}/${free}`,
      cells: [
        workload ? ui.twoLines(ui.workloadAnchor(cluster, workload), workload.kind) : free ? "Free GPUs" : name || "(none)",
        now && f.cents(now.idle_cost_usd),
        ui.meter(share, f.ratio(share), "amber"),
        now && f.number(now.idle_gpu_hours, 1),
        now && f.cents(now.cost_usd),
        now?.released_gpu_hours == null ? null : f.cents(now.saved_usd),
        ...(compared ? [previous && f.cents(previous.idle_cost_usd), previous && f.cents(previous.cost_usd)] : []),
      ],
    };
  };
  const names = [GROUPINGS[by], ">Wasted", ">Idle share", ">Idle GPU-hours", ">Spent", ">Saved"];
  const table = ui.table(compared ? [...names, ">Wasted before", ">Spent before"] : names, rows.map(row));
  return ui.card(`By ${by}`, { aside: "most waste first" }, table, ui.more(omitted, "row"));
}
