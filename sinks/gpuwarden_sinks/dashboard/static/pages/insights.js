import { getSlow } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { changed } from "../links.js";
import * as ui from "../components.js";

const LIMIT_MAX = 500;
const SIGNALS = {
  hardware: "Hardware",
  job_failures: "Job failures",
  out_of_memory: "Out of memory",
  right_sizing: "Right-sizing",
  utilization_gap: "GPU util that overstates the work",
  workload_pattern: "Workload patterns",
  productive: "Productive",
};

export async function insights({ hours = 6, limit = 5 }) {
  const answer = await getSlow("insights", { hours, limit });
  const span = answer.period?.covered_ms > 0 && `From ${f.covered(answer.period)} of history`;
  const section = ([signal, title]) => {
    const found = answer.insights.filter((insight) => insight.signal === signal);
    const omitted = answer.omitted[signal];
    const longer = h("a", { href: changed({ limit: Math.min(10 * limit, LIMIT_MAX) }) }, `${f.number(omitted)} more`);
    return found.length > 0 && ui.card(title, { aside: omitted > 0 && longer }, insightList({ insights: found }));
  };
  const sections = () => (answer.insights.length ? Object.entries(SIGNALS).map(section) : insightList(answer));
  return [ui.heading("Insights", [span], ui.spanSwitcher(hours)), ui.unlessRefused(answer, sections)];
}

export function insightList({ insights: found }) {
  if (!found.length) return ui.empty("Nothing stands out in this period.");
  const item = ({ severity, summary, advice, cluster, node, workload }) => {
    const links = [workload && ui.workloadAnchor(cluster, workload), node && ui.nodeAnchor(cluster, node)];
    const second = h("p.second", null, advice, links.filter(Boolean).map((link) => [" · ", link]));
    return h("li", null, ui.severityBadge(severity), h("div", null, h("p", null, summary), second));
  };
  return h("ul.items", null, found.map(item));
}
