"""Findings in words that a person can act on."""

from typing import Any

from gpuwarden_common.caveats import GUESSED_HOLDER, NO_PIPES
from gpuwarden_common.health_causes import advice
from gpuwarden_common.text import counted, dollars, duration, workload_label
from gpuwarden_schemas import Finding, FindingKind, NodeFacts
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.agent_tracker import AgentTracker
from gpuwarden_stream.engine.device import Device
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.holdings import TrackedHolding
from gpuwarden_stream.engine.ledger import NANO
from gpuwarden_stream.engine.node import Node

_NAMES_SHOWN = 3
_HEALTH_WORDS = {"WARN": "shows warning signs", "HOT": "is too hot", "CRIT": "is failing"}
_DOUBTS = {
    NO_PIPES: " This is less sure, because the FP32, FP16 and integer pipes are not all reported.",
    GUESSED_HOLDER: " Nothing names the holder, so it is only a guess.",
}


class Describer:
    """Writes one node's findings. `OpenFindings` adds the id, severity and times."""

    def __init__(self, node: Node, now_ms: int) -> None:
        self._node = node
        self._now_ms = now_ms

    def idle(self, gpu: Gpu, device: Device, holding: TrackedHolding, since_ms: int) -> Finding:
        text = f"has been idle for {self._since(since_ms)}"
        if device.assessment.reason == "spinning":
            text += ", though a polling loop keeps its GPU util high"
        return self._of_holding("idle", gpu, device, holding, text)

    def memory_held(
        self, gpu: Gpu, device: Device, holding: TrackedHolding, since_ms: int
    ) -> Finding:
        used = device.memory_used_mib
        memory = "memory" if used is None else f"{used:,.0f} MiB"
        text = f"has held {memory} without doing any work for {self._since(since_ms)}"
        return self._of_holding("memory_held", gpu, device, holding, text)

    def stalled(self, gpu: Gpu, device: Device, holding: TrackedHolding, since_ms: int) -> Finding:
        means = window.Averages(device.assessment.window)
        sure = None not in (means.ratio(window.FLOAT), means.ratio(window.INTEGER))
        text = (
            f"has looked busy for {self._since(since_ms)} with no "
            f"{'arithmetic' if sure else 'tensor work'}, no memory traffic and low power, which "
            "suggests a hung job"
        )
        return self._of_holding("stalled", gpu, device, holding, text, () if sure else (NO_PIPES,))

    def health(self, gpu: Gpu, _since_ms: int) -> Finding:
        codes, reasons = gpu.health.codes, gpu.health.sentences()
        text = f"{_HEALTH_WORDS[gpu.health.state]}: {'; '.join(reasons[:5])}. {advice(codes)}"
        finding = self._of_gpu("health", gpu, text)
        finding.health_codes, finding.remedy = codes, gpu.health.remedy
        return finding

    def frozen(self, gpu: Gpu, since_ms: int) -> Finding:
        text = (
            f"has given the same readings for {self._since(since_ms)}, so it has no verdict. "
            "Restart DCGM or its exporter on the node."
        )
        return self._of_gpu("telemetry_fault", gpu, text)

    def stuck_counter(self, gpu: Gpu, device: Device, _since_ms: int) -> Finding:
        means = window.Averages(device.assessment.window)
        basis = "engine activity" if device.from_engine else "GPU util"
        if means.ratio(window.UNCOUNTED):
            against = "while it draws working power"
        else:
            against = f"at {means.ratio(window.GPU_UTIL) or 0:.0%} GPU util"
        text = (
            f"reads {means.ratio(window.ACTIVITY) or 0:.1%} {basis} {against}. The counter looks "
            "stuck, so the GPU does not count as idle. Restart DCGM or its exporter on the node."
        )
        return self._of_gpu("telemetry_fault", gpu, text)

    def skew(self, skew_ms: int, _since_ms: int) -> Finding:
        return self._finding(
            "telemetry_fault",
            f"The clock of {self._node.name} is {duration(abs(skew_ms))} "
            f"{'ahead of' if skew_ms > 0 else 'behind'} Kafka's. Its timestamps are corrected. "
            "Check NTP on the node.",
        )

    def times(self, agent: AgentTracker, _since_ms: int) -> Finding:
        if agent.set_back_ms:
            text = (
                f"The time of {self._node.name} was set back by {duration(agent.set_back_ms)}. Its "
                "windows start again, and time that was already booked is not booked twice."
            )
        else:
            text = (
                f"gpuwarden left {counted(agent.dropped, 'sample')} of {self._node.name} out of "
                "windows and costs, for being dated in the future or before the latest one."
            )
        return self._finding("telemetry_fault", f"{text} Check NTP on the node and the brokers.")

    def unanswered(self, since_ms: int) -> Finding:
        return self._finding(
            "telemetry_fault",
            f"No GPU on {self._node.name} has answered for {self._since(since_ms)}. "
            "Run `gpuwarden doctor` there, and check the driver and the kernel log.",
        )

    def two_agents(self, _since_ms: int) -> Finding:
        return self._finding(
            "telemetry_fault",
            f"Two agents report as {self._node.name}, and only one is counted. "
            "Stop one, or give each node its own name.",
        )

    def source_problem(self, problem: str, _since_ms: int) -> Finding:
        finding = self._finding(
            "telemetry_fault",
            f"Prometheus gives no current GPU metrics, so faults go unseen. {problem}",
        )
        finding.node = None
        return finding

    def silent(self, facts: NodeFacts | None, since_ms: int) -> Finding:
        name = self._node.name
        if self._node.at_ms is None:
            text = f"{name} has GPUs but has never sent a sample. Check that the agent runs there."
        else:
            text = f"{name} has sent no sample for {self._since(since_ms)}"
            cordoned = facts is not None and facts.cordoned
            text += ", and is cordoned." if cordoned else ". Check the node and its agent."
        return self._of_node("node_silent", text, facts)

    def unclaimed(self, facts: NodeFacts, since_ms: int) -> Finding:
        gpus = self._node.gpus.values()
        models = _name_list(sorted({gpu.model or "model unknown" for gpu in gpus}))
        hardware = f" ({counted(len(gpus), 'GPU')}, {models})" if gpus else ""
        text = f"{self._node.name}{hardware} has had no holder for {self._since(since_ms)}."
        if facts.drain_blockers:
            text += f" It cannot be drained: {_name_list(list(facts.drain_blockers))}."
        elif facts.node_pool:
            text += f" Nothing appears to block a drain; check NodePool {facts.node_pool}."
        return self._of_node("node_unclaimed", text, facts)

    def _of_holding(
        self,
        kind: FindingKind,
        gpu: Gpu,
        device: Device,
        holding: TrackedHolding,
        text: str,
        caveats: tuple[str, ...] = (),
    ) -> Finding:
        if holding.holder.kind == "unknown":
            caveats += (GUESSED_HOLDER,)
        sharers = len(device.holdings)
        usd = None if device.price_nano is None else device.price_nano / NANO / sharers
        activity = window.Averages(device.assessment.window).shown(window.ACTIVITY)
        basis = "activity" if device.from_engine else "GPU util"
        shared_by = f" (one of {sharers} holders)" if sharers > 1 else ""
        return self._finding(
            kind,
            f"{self._gpu_label(gpu, device)}, held by {_holder_label(holding)}{shared_by}, {text}: "
            f"mean {basis} {activity or 0:.1%}.{_cost(usd)}"
            + "".join(_DOUBTS[code] for code in caveats),
            gpu,
            holding,
            caveats=caveats,
            instance=device.instance,
            activity_ratio=activity,
            cost_usd_per_hour=usd,
            gpu_share=device.gpu_share / sharers,
            spinning=device.assessment.reason == "spinning",
        )

    def _of_gpu(self, kind: FindingKind, gpu: Gpu, text: str) -> Finding:
        holdings = [holding for device in gpu.devices for holding in device.holdings]
        held = (
            f", held by {_name_list([_holder_label(holding) for holding in holdings])},"
            if holdings
            else ""
        )
        usd = _price([gpu])
        summary = f"{self._gpu_label(gpu)}{held} {text}{_cost(usd)}"
        sole = holdings[0] if len(holdings) == 1 else None
        return self._finding(kind, summary, gpu, sole, cost_usd_per_hour=usd)

    def _of_node(self, kind: FindingKind, text: str, facts: NodeFacts | None) -> Finding:
        usd = (facts and facts.price_usd_per_hour) or _price(list(self._node.gpus.values()))
        return self._finding(kind, text + _cost(usd), cost_usd_per_hour=usd)

    def _finding(
        self,
        kind: FindingKind,
        summary: str,
        gpu: Gpu | None = None,
        holding: TrackedHolding | None = None,
        **fields: Any,
    ) -> Finding:
        if gpu is not None:
            fields |= {"uuid": gpu.uuid, "index": gpu.index, "model": gpu.model}
        if holding is not None:
            fields |= {"holder": holding.holder, "workload": holding.workload, "team": holding.team}
        return Finding(
            id="",
            kind=kind,
            severity="notice",
            peak_severity="notice",
            summary=summary,
            cluster=self._node.cluster,
            node=self._node.name,
            since_ms=0,
            opened_at_ms=0,
            updated_at_ms=0,
            **fields,
        )

    def _gpu_label(self, gpu: Gpu, device: Device | None = None) -> str:
        name = f"GPU {gpu.index}" if gpu.index is not None else gpu.uuid
        if device is not None and device.instance is not None:
            name = f"MIG instance {device.instance} {device.profile}".rstrip() + f" of {name}"
        return f"{name}{f' ({gpu.model})' if gpu.model else ''} on {self._node.name}"

    def _since(self, since_ms: int) -> str:
        return duration(self._now_ms - since_ms)


def _holder_label(holding: TrackedHolding) -> str:
    holder, label = holding.holder, workload_label(holding.workload)
    if holder.kind == "process":
        label = f"{holder.name} (pid {holder.uid})" if holder.uid else holder.name
    return f"{label} of {holder.user}" if holder.user else label


def _name_list(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _price(gpus: list[Gpu]) -> float | None:
    prices = [device.price_nano for gpu in gpus for device in gpu.devices]
    return sum(filter(None, prices)) / NANO if prices and None not in prices else None


def _cost(usd: float | None) -> str:
    return " Its price is unknown." if usd is None else f" It costs {dollars(usd)} an hour."
