// A button for each thing that a person can change. Each is absent where it would be refused.

import { Refused, get, post } from "./api.js";
import { button, showMessage } from "./button.js";
import { localTimes } from "./components.js";
import { choice, dialog, field } from "./dialog.js";
import { h } from "./dom.js";
import * as f from "./format.js";
import { refreshPage, session, userName } from "./session.js";

const SPANS = [[1, "1 hour"], [4, "4 hours"], [24, "1 day"], [168, "7 days"], [720, "30 days"]];
const CLEARED_WITHIN_MS = 20_000;
const POLL_MS = 500;
/** The health codes that an acknowledgement clears although the GPU is not CRIT. */
export const LINK_FAULTS = ["nvlink_down", "pcie_link_narrow"];
/** The codes that keep a GPU CRIT whatever is acknowledged. */
export const LASTING_FAULTS = ["row_remap_failed"];

export const controls = (...each) => h("div.controls", null, each);

/** `send` gets the dialog's values and `by`, and resolves to a sentence about the result. */
export function action(label, { title, effect, fields = () => [], send }) {
  const submit = async ({ by = userName.get(), ...values }) => {
    try {
      const result = await send({ ...values, by });
      if (!session.proxyUser) userName.set(by);
      showMessage(localTimes(result));
    } finally {
      refreshPage();
    }
  };
  const ask = () => dialog({ title, body: [h("p", null, effect), fields(), nameField()], confirm: label, submit });
  return session.mayWrite && button(label, ask);
}

function nameField() {
  if (userName.get()) return h("p.second", null, `This is recorded under the name ${userName.get()}.`);
  const value = session.server.simulated && "visitor";
  return field("Your name, for the record", { name: "by", value, required: true, pattern: ".*\\S.*", maxlength: 100 });
}

export const spanField = (hours) => choice("For", "hours", SPANS, hours);

const message = async (route, body) => (await post(route, body)).message;

const canClear = (critical, codes = []) =>
  (critical || codes.some((code) => LINK_FAULTS.includes(code))) && !codes.some((code) => LASTING_FAULTS.includes(code));

const hasLatchedFault = (device) => canClear(device.health === "CRIT", device.health_codes);

export const acknowledgeDevice = ({ cluster, node, device }) => hasLatchedFault(device) && acknowledge(cluster, node, device);

/** The server caches a large fleet's findings, and goes on listing these for some seconds. */
const acknowledged = new Set();
const version = (finding) => `${finding.id} ${finding.updated_at_ms}`;

export const wasAcknowledged = (finding) => acknowledged.has(version(finding));

export const acknowledgeFinding = (finding) =>
  finding.kind === "health" &&
  canClear(finding.severity === "critical", finding.health_codes) &&
  acknowledge(finding.cluster, finding.node, finding, () => acknowledged.add(version(finding)));

function acknowledge(cluster, node, { uuid, index }, onCleared) {
  const gpu = `${f.deviceName({ uuid, index })} on ${node}`;
  const send = async ({ by }) => {
    const { sent } = await post("ack", { subject: index == null ? uuid : `${cluster}/${node}:${index}`, by });
    if (!sent.length) throw new Refused(`${gpu} has no fault now that an acknowledgement clears.`);
    await untilCleared(cluster, node, uuid);
    onCleared?.();
    return `The fault of ${gpu} is cleared.`;
  };
  const effect =
    "This clears the fault and resolves its alert, so do it once the GPU has been checked or reset. " +
    "If the node is in quarantine and has no other fault, it returns to service.";
  return session.server.caught_up && action("Acknowledge", { title: `Acknowledge the fault of ${gpu}?`, effect, send });
}

/** The server only passes an acknowledgement on. The engine clears the fault a moment later. */
async function untilCleared(cluster, node, uuid) {
  for (const endMs = Date.now() + CLEARED_WITHIN_MS; Date.now() < endMs; ) {
    const { devices } = await get("node", { cluster, node });
    if (!devices.some(({ device }) => device.uuid === uuid && hasLatchedFault(device))) return;
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  throw new Refused("The acknowledgement was sent, but the fault is still there. It may have recurred, or the worker may be down.");
}

export const snooze = (workload) =>
  action("Snooze", {
    title: `Snooze ${f.workloadName(workload)}?`,
    effect: "gpuwarden will not stop it for this long, and withdraws any warning. Its alerts go on.",
    fields: () => spanField(24),
    send: ({ hours, by }) => message("reclaims/snooze", { workload: f.workloadKey(workload), hours: Number(hours), by }),
  });

export const endSnooze = (workload) =>
  action("End snooze", {
    title: `End the snooze of ${f.workloadName(workload)}?`,
    effect: "If it is idle and has opted in, gpuwarden may warn it and then stop it.",
    send: ({ by }) => message("reclaims/snooze", { workload: f.workloadKey(workload), hours: 0, by }),
  });

/** Nothing brings back a cancelled Slurm job, or an evicted pod that has no owner. */
export const undo = ({ workload }) =>
  !["SlurmJob", "Pod"].includes(workload.kind) &&
  action("Undo", {
    title: `Start ${f.workloadName(workload)} again?`,
    effect: "This restores its spec in the cluster, and snoozes it. Progress that it lost does not come back.",
    send: ({ by }) => message("reclaims/undo", { workload: f.workloadKey(workload), by }),
  });

export const release = ({ node, release_refusal: refusal }) =>
  !refusal &&
  action("Return to service", {
    title: `Return ${node} to service?`,
    effect: "This lifts gpuwarden's cordon, so the scheduler may place new work on the node at once.",
    send: ({ by }) => message("quarantine/release", { node, by }),
  });

export const resetReclaimBreaker = ({ breaker }) =>
  breaker.tripped_at_ms != null &&
  action("Reset breaker", {
    title: "Reset the reclaim breaker?",
    effect: "gpuwarden will warn and stop idle workloads again. Check the latest reclaims first.",
    send: ({ by }) => message("reclaims/reset-breaker", { by }),
  });

export const resetQuarantineBreaker = ({ breaker_tripped_at_ms: trippedAtMs }) =>
  trippedAtMs != null &&
  action("Reset breaker", {
    title: "Reset the quarantine breaker?",
    effect: "gpuwarden will take more nodes with a failed GPU out of service at once. Check that their faults are real first.",
    send: ({ by }) => message("quarantine/reset-breaker", { by }),
  });
