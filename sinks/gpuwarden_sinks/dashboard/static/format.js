// Numbers, times and names, spelled as the commands spell them.

export const MISSING = "–";

const fixed = (value, digits) =>
  value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const number = (value, digits = 0) => (value == null ? MISSING : fixed(value, digits));

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function dollars(usd) {
  if (usd == null) return "unpriced";
  const size = Math.abs(usd);
  return `${usd < 0 ? "−" : ""}$${size >= 10 ? fixed(size, 2) : fixed(size, 3).replace(/0$/, "")}`;
}

/** A sum of money. `dollars` is for hourly prices, and may show a third decimal. */
export function cents(usd) {
  if (usd == null) return dollars(usd);
  return usd > 0 && usd < 0.005 ? "<$0.01" : `$${fixed(usd, 2)}`;
}

export const wholeDollars = (usd) => (usd >= 100 ? `$${number(usd)}` : cents(usd));

export const hourly = (usd) => (usd == null ? "unpriced" : `${dollars(usd)}/h`);

/** A count of physical GPUs, of which a MIG instance or a share is a fraction. */
export const gpus = (count) => count.toLocaleString("en-US", { maximumFractionDigits: 2 });

export const percent = (value) => (value == null ? MISSING : `${number(value)}%`);

export function ratio(value) {
  if (value == null) return MISSING;
  return `${Number((value * 100).toFixed(value < 0.1 ? 1 : 0))}%`;
}

/** Three digits, so that a mean of 4.96% does not read as its 5% threshold. */
export const exactRatio = (value) =>
  value == null ? MISSING : `${Number(Number((value * 100).toFixed(2)).toPrecision(3))}%`;

export const gib = (mib) => (mib == null ? MISSING : number(mib / 1024, mib < 10_240 ? 1 : 0));

export const withUnit = (value, unit) => (value == null ? MISSING : `${number(value)} ${unit}`);

export function duration(spanMs) {
  const seconds = Math.max(0, Math.round(spanMs / 1000));
  if (seconds < 60) return `${seconds} s`;
  const minutes = Math.floor(seconds / 60);
  const [days, hours] = [Math.floor(minutes / 1440), Math.floor(minutes / 60) % 24];
  const parts = days ? [[days, "d"], [hours, "h"]] : [[hours, "h"], [minutes % 60, "min"]];
  return parts.filter(([count]) => count).map((part) => part.join(" ")).join(" ");
}

export const clock = (atMs) =>
  new Date(atMs).toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

export const day = (atMs) =>
  new Date(atMs).toLocaleDateString([], { month: "short", day: "numeric" });

export const moment = (atMs) => `${day(atMs)}, ${clock(atMs)}`;

export const words = (name) => name.replaceAll("_", " ");

export const capitalWords = (name) => words(name).replace(/^./, (first) => first.toUpperCase());

/** The dollars of one cause of waste, or its GPU-hours where it has no price. */
export function wasted({ gpu_hours: hours, cost_usd: usd }) {
  if (!hours) return null;
  return usd == null ? `${number(hours, 1)} GPU-h` : cents(usd);
}

/** The same for what one cause wastes now. */
export function wastedNow({ devices, cost_usd_per_hour: usd }) {
  if (!devices) return null;
  return usd == null ? counted(devices, "device") : hourly(usd);
}

/** Return `$3.00 idle, $9.00 hardware`. The server names the causes. */
export const byCause = (causes, amount) =>
  Object.entries(causes)
    .filter(([, each]) => amount(each))
    .map(([cause, each]) => `${amount(each)} ${words(cause)}`)
    .join(", ");

export const shortModel = (model) => model.replace(/^(NVIDIA|Tesla) /, "");

/** Return a node's name without its domain, for where room is short. */
export const hostName = (node) => node.replace(/^([^.]+)\.[a-z][a-z0-9.-]*$/i, "$1");

export function workloadName({ kind, namespace, name }) {
  if (kind === "Unknown") return "an unknown holder";
  return namespace ? `${namespace}/${name}` : name;
}

export const workloadKey = ({ namespace = "", kind, name }) => `${namespace}/${kind}/${name}`;

const PAST = [
  [/\b(?:is|has been) (failing|slow|too hot|idle)\b/, "was $1"],
  [/\bare (failing|slow)\b/, "were $1"],
  [/\bshows warning signs\b/, "showed warning signs"],
  [/\bhas (held|looked|sent|had|waited)\b/, "$1"],
  [/\bhas (given|answered)\b/, "had $1"],
  [/\bIt slows\b/, "It slowed"],
];

/** The summary of a finding or an incident keeps its last words when it resolves. */
export const pastTense = (summary) => PAST.reduce((text, [present, past]) => text.replace(present, past), summary);

export function deviceName({ index, uuid, instance, profile }) {
  const gpu = `GPU ${index ?? uuid.slice(0, 12)}`;
  return instance == null ? gpu : `${gpu} · MIG ${instance}${profile ? ` (${profile})` : ""}`;
}
