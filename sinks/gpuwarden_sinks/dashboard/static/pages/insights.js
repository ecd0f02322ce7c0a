import { getSlow } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import * as p from "../parts.js";

const SIGNALS = {
  hardware: "Hardware",
  job_failures: "Job failures",
  out_of_memory: "Out of memory",
  right_sizing: "Right-sizing",
  utilization_gap: "GPU util that overstates the work",
  workload_pattern: "Workload patterns",
  productive: "Productive",
};

export async function insights({ hours = 6 }) {
  const answer = await getSlow("insights", { hours, limit: 8 });
  const span = answer.period?.covered_ms > 0 && `From ${f.duration(answer.period.covered_ms)} of history`;
  const section = ([signal, title]) => {
    const found = answer.insights.filter((insight) => insight.signal === signal);
    return found.length > 0 && p.card(title, {}, insightList({ insights: found }), p.more(answer.omitted[signal], "insight"));
  };
  const sections = () => (answer.insights.length ? Object.entries(SIGNALS).map(section) : insightList(answer));
  return [p.heading("Insights", [span], p.spanSwitcher(hours)), p.unlessRefused(answer, sections)];
}

export function insightList({ insights: found }) {
  if (!found.length) return p.empty("Nothing stands out in this span.");
  const item = ({ severity, summary, advice, cluster, node, workload }) => {
    const links = [workload && p.workloadAnchor(cluster, workload), node && p.nodeAnchor(cluster, node)];
    const facts = [advice, ...links].filter(Boolean).map((fact) => h("span", null, fact));
    return h("li", { key: summary }, p.severityBadge(severity), h("div", null, h("p", null, summary), h("p.facts", null, facts)));
  };
  return h("ul.items", null, found.map(item));
}
