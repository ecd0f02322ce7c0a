import * as ui from "../components.js";
import { GROUPINGS, askedScope, costReport, costStats, costTable, scopeSwitchers } from "../costs.js";
import { h } from "../dom.js";
import { askedPeriod, periodFacts, periodSwitcher } from "../period.js";

export async function cost({ by = "namespace" }, { at_ms: nowMs }) {
  // A model's row includes its free GPUs already.
  const scope = { ...askedScope(), ...(by === "model" && { spread_free: null }) };
  const report = await costReport(scope, nowMs, { by });
  const figures = () => [costStats(report), ui.card(`By ${by}`, { aside: "most waste first" }, costTable(report, scope))];
  return [
    ui.heading("Cost", periodFacts(report.period), periodSwitcher(askedPeriod(), nowMs)),
    h("div.heading.choices", { key: "choices" }, ui.switcher("Group by", "by", by, Object.entries(GROUPINGS)), scopeSwitchers(scope, report)),
    ui.unlessRefused(report, () => (report.total ? figures() : ui.empty("Nothing is recorded in this period."))),
  ];
}
