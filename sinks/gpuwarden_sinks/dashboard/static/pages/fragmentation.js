import { get } from "../api.js";
import { h } from "../dom.js";
import * as f from "../format.js";
import { nodeLink } from "../links.js";
import { mark } from "../symbols.js";
import * as ui from "../components.js";

const REQUESTS = { parameter: "requests-offset", size: 10 };
const NODES = { parameter: "nodes-offset", size: 60 };
const WAITS_FOR = { admission: "Kueue has not admitted it", claim: "its DRA claim is not allocated" };
const SLOTS = {
  free: { shape: "gap", label: "free" },
  taken: { shape: "busy", label: "taken" },
  idle: { shape: "idle", label: "taken, but idle" },
  closed: { shape: "silent", label: "on a node that takes no work" },
  sick: { shape: "fault", label: "CRIT" },
};
const STATES = {
  stranded: { severity: "warning", why: "enough are free, but not together" },
  short: { severity: "notice", why: "too few are free" },
  fits: { severity: "info", why: "it waits for something other than GPUs" },
};

export async function fragmentation(_, { at_ms: nowMs }) {
  const answer = await get("fragmentation");
  const title = ui.heading("Fragmentation", ["Free GPUs that are too scattered to use"]);
  if (!answer.models.length) return [title, ui.empty("No node has reported yet.")];
  return [
    title,
    headline(answer, nowMs),
    ui.card("Waiting requests", {}, waiting(answer, nowMs)),
    ui.card("Gaps by node", { aside: "nodes with gaps first" }, gaps(answer)),
    ui.card("By model", { aside: "stranded: the share of free GPUs that requests of a size cannot use" }, models(answer)),
  ];
}

function headline({ models: measures, waiting: requests, waiting_omitted: omitted, at_ms: analysedMs }, nowMs) {
  const known = (name) => measures.map((measure) => measure[name]).filter((value) => value != null);
  const sum = (name) => (known(name).length ? known(name).reduce((a, b) => a + b) : null);
  const scattered = sum("scattered");
  const cost = scattered ? `${f.hourly(sum("scattered_cost_usd_per_hour") || null)}; nothing queued fits them` : "Free, but in blocks too small for any queued request";
  const longest = Math.max(0, ...known("longest_wait_ms"));
  return ui.stats(
    ui.stat("Free for work", f.number(sum("free")), `of ${f.counted(sum("devices"), "device")}`),
    ui.stat("Largest block", f.number(Math.max(...known("largest_block"))), "Free together on one node"),
    ui.stat("Scattered", f.number(scattered), scattered == null ? "The queue is unknown" : cost, { alarming: scattered > 0 }),
    ui.stat("Waiting", f.number(requests.length + omitted), longest ? `Multi-GPU requests for up to ${f.duration(longest + nowMs - analysedMs)}` : "No multi-GPU request is waiting"),
  );
}

function waiting({ waiting: requests, waiting_omitted: omitted, without_demand: blind, holds }, nowMs) {
  const item = (request) => {
    const { cluster, holder, workload, count, nodes, pods, resource, state, plan } = request;
    const places = (nodes > 1 && ` on each of ${nodes} nodes`) || (pods > 1 && ` for each of ${pods} pods`) || "";
    const size = `${count} × ${resource}${places}${request.needs_nvlink ? " with NVLink" : ""}`;
    const facts = [h("b", null, modelsNeeded(request)), `${f.number(request.free)} free`, `largest block ${request.largest_block}`, STATES[state].why];
    return h(
      "li",
      { key: `${cluster}/${holder.namespace}/${holder.name}` },
      h(`span.badge.severity-${STATES[state].severity}`, null, state),
      h(
        "div",
        null,
        h("p", null, ui.workloadAnchor(cluster, workload), " has waited ", ui.since(request.since_ms, nowMs), ` for ${size}.`),
        ui.facts([...facts, WAITS_FOR[request.waits_for]]),
        plan && advice(cluster, plan),
      ),
    );
  };
  const page = ui.shownPart(requests, REQUESTS);
  return [
    requests.length ? h("ul.items", null, page.items.map(item)) : !blind.length && ui.empty("Nothing is waiting for a GPU."),
    ui.pager(page.items.length, page.omitted, REQUESTS),
    omitted > 0 && ui.note(`Another ${f.number(omitted)} wait that are not listed.`),
    holds.map(({ node, workload }) => ui.note(`${node} is left to drain for ${f.workloadName(workload)}.`)),
    blind.length > 0 && ui.note(`The queue of ${blind.join(", ")} is unknown. Run `, ui.code("gpuwarden cluster-agent"), " there."),
  ];
}

function modelsNeeded({ models: names }) {
  if (!names.length) return "no node that takes work is of the kind that it needs";
  return `${names.length > 1 ? "can use" : "needs"} ${names.map(f.shortModel).join(" or ")}`;
}

function advice(cluster, { summary, steps }) {
  const step = ({ action, workload, holder, node, to_node: to, gpus, reapable }) =>
    h(
      "li",
      null,
      action === "move"
        ? [`Move ${holder.name} of `, ui.workloadAnchor(cluster, workload), " from ", ui.nodeAnchor(cluster, node), to && [" to ", ui.nodeAnchor(cluster, to)]]
        : ["Reclaim ", ui.workloadAnchor(cluster, workload), " on ", ui.nodeAnchor(cluster, node)],
      h("span.second", null, ` · ${f.counted(gpus, "GPU")}${action === "reclaim" && !reapable ? "; it has not opted in, so ask its owner" : ""}`),
    );
  return h("div.plan", null, h("p", null, h("b", null, "Plan: "), summary), steps.length > 0 && h("ol.steps", null, steps.map(step)));
}

function gaps({ nodes, nodes_omitted: omitted }) {
  const tile = ({ cluster, node, model, free, cordoned, scattered, slots }) => {
    const count = cordoned ? "cordoned" : `${free} ${scattered ? "scattered" : "free"}`;
    return h(
      "a.tile",
      { key: `${cluster}/${node}/${model}`, href: nodeLink(cluster, node), title: node },
      h("span.tile-head", null, h("b", null, f.hostName(node)), h(scattered ? "span.badge.severity-warning" : "span.second", null, count)),
      h("span.cells", null, slots.map(({ state }) => mark(SLOTS[state].shape, 15))),
    );
  };
  const { items: shown, omitted: following } = ui.shownPart(nodes, NODES);
  const ofModel = (model) =>
    h(
      "div",
      { key: model },
      h("h3.tiles-title", null, f.shortModel(model)),
      h("div.tiles", null, shown.filter((node) => node.model === model).map(tile)),
    );
  return [
    h("ul.legend", null, Object.values(SLOTS).map(({ shape, label }) => h("li", null, mark(shape), label))),
    h("div.shelves", null, [...new Set(shown.map(({ model }) => model))].map(ofModel)),
    ui.pager(shown.length, following, NODES),
    omitted > 0 && ui.note(`Another ${f.number(omitted)} are not listed. The table below counts them all.`),
  ];
}

function models({ models: measures }) {
  const several = new Set(measures.map(({ cluster }) => cluster)).size > 1;
  const keyOf = ({ size, nvlink }) => `${size}${nvlink ? " with NVLink" : ""}`;
  const all = measures.flatMap(({ sizes }) => sizes).filter(({ size }) => size > 1).sort((a, b) => a.size - b.size);
  const sizes = [...new Set(all.map(keyOf))];
  const row = (measure) => {
    const stranded = (key) => measure.sizes.find((size) => keyOf(size) === key)?.stranded_ratio;
    return {
      key: `${measure.cluster}/${measure.model}`,
      cells: [
        ui.twoLines(f.shortModel(measure.model), several && measure.cluster),
        f.number(measure.devices),
        f.number(measure.free),
        f.number(measure.largest_block),
        f.number(measure.scattered),
        ...sizes.map((key) => ui.meter(stranded(key), f.ratio(stranded(key)), "amber")),
      ],
    };
  };
  const names = ["Model", ">Devices", ">Free", ">Largest block", ">Scattered", ...sizes.map((key) => `>Stranded for ${key}`)];
  return ui.table(names, measures.map(row), { name: "models" });
}
