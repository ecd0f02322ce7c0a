"""Why a device has its verdict: a sentence, and its means beside the thresholds."""

from typing import Final, Literal, Protocol

from gpuwarden_common.caveats import CAVEATS, NO_PIPES
from gpuwarden_common.duplicates import SAME_UUID, was_told_apart
from gpuwarden_common.text import duration, percent
from gpuwarden_schemas import DeviceState, Means, NodeState, Reason
from gpuwarden_sinks.api.models import Explanation, VerdictCheck


class FixedThresholds(Protocol):
    """The engine's rules that no policy overrides, and that states therefore do not carry."""

    @property
    def observed_ratio_min(self) -> float: ...
    @property
    def stalled_from_ratio(self) -> float: ...
    @property
    def stalled_pipes_below_ratio(self) -> float: ...
    @property
    def stalled_integer_below_ratio(self) -> float: ...
    @property
    def stalled_power_below_ratio(self) -> float: ...
    @property
    def spinning_from_percent(self) -> float: ...
    @property
    def stuck_power_from_ratio(self) -> float: ...


_SENTENCES: Final[dict[Reason, str]] = {
    "no_holder": "Nobody holds it.",
    "window_filling": "It has been held for less than the {window} that a verdict needs.",
    "too_few_readings": "There were too few readings in the last {window} for a verdict.",
    "frozen": "Its energy counter has stopped, so its readings are stale. Restart their source.",
    "below_threshold": "Mean activity was {activity} over the last {window}, under the {idle} "
    "threshold, and no other counter shows work.",
    "spinning": "GPU util is high, but mean activity was {activity} over the last {window}: "
    "it polls without computing. It is reported, and never reclaimed.",
    "stuck_counter": "Activity reads {activity}, but power or other readings show work, "
    "so that counter may be stuck.",
    "other_work": "Mean activity was only {activity}, but another counter shows work.",
    "no_arithmetic": "It was {activity} active over the last {window} with almost no arithmetic, "
    "memory traffic or power: a hung collective operation or a busy-wait loop.",
    "active": "Mean activity was {activity} over the last {window}, not under the {idle} "
    "threshold.",
}
_DOUBTED: Final = ("spinning", "stuck_counter")


def explain(node: NodeState, device: DeviceState, rules: FixedThresholds) -> Explanation:
    policy = device.policy
    why = _SENTENCES[device.reason].format(
        window=duration(policy.window_seconds * 1000) if policy else "window",
        idle=percent(policy.idle_below_ratio, precise=True) if policy else "idle",
        activity=percent(device.activity_ratio, precise=True),
    )
    if device.activity_from == "gpu_util" and device.verdict != "free":
        why += " Activity is GPU util here, which cannot tell waiting from computing."
    if device.holders_stale:
        why += " Its holders cannot be read now, so the last known ones are shown."
    # The missing pipes put only one verdict in doubt.
    beside_the_point = None if device.verdict == "stalled" else CAVEATS[NO_PIPES]
    why = " ".join([why, *(each for each in caveats_of(device) if each != beside_the_point)])
    if node.silent:
        why = f"Its node is silent. When it last reported: {why}"
    checks = _checks(device, rules)
    return Explanation(
        node.cluster, node.node, node.source, node.sampled_at_ms, node.silent, device, why, checks
    )


def caveats_of(device: DeviceState) -> list[str]:
    """Return a sentence for each guess, and for each rule that lacks a metric."""
    sentences = [CAVEATS[code] for code in device.caveats if code in CAVEATS]
    return sentences + [SAME_UUID] * was_told_apart(device.uuid)


def began_ms(device: DeviceState) -> int:
    """Return when the device's state began. As in findings, this includes the first window."""
    if device.verdict not in ("idle", "stalled") or device.policy is None:
        return device.verdict_since_ms
    held_since_ms = min((holding.since_ms for holding in device.holdings), default=0)
    return max(held_since_ms, device.verdict_since_ms - int(device.policy.window_seconds * 1000))


def _checks(device: DeviceState, rules: FixedThresholds) -> list[VerdictCheck]:
    means, policy = device.means, device.policy
    if means is None or policy is None:
        return []
    checks = [
        _check("any", "Window observed", means.observed_ratio, ">=", rules.observed_ratio_min)
    ]
    checks += _idle_checks(means, policy.idle_below_ratio)
    if device.reason in _DOUBTED:
        util, spinning_from = _ratio(means.gpu_util_percent), rules.spinning_from_percent / 100
        checks += [
            _check("spinning", "GPU util", util, ">=", spinning_from),
            _check(
                "spinning", "Power / limit", means.power_ratio, "<", rules.stuck_power_from_ratio
            ),
        ]
    if (means.activity_ratio or 0) >= rules.stalled_from_ratio:
        checks += _stall_checks(means, rules)
    return checks


def _idle_checks(means: Means, below: float) -> list[VerdictCheck]:
    others = {
        "SM": means.sm_ratio,
        "Tensor": means.tensor_ratio,
        "DRAM": means.dram_ratio,
        "Encoder": _ratio(means.encoder_percent),
        "Decoder": _ratio(means.decoder_percent),
    }
    known = {name: value for name, value in others.items() if value is not None}
    values = {"Activity": means.activity_ratio, **known}
    return [_check("idle", name, value, "<", below) for name, value in values.items()]


def _stall_checks(means: Means, rules: FixedThresholds) -> list[VerdictCheck]:
    pipes = {"Tensor": means.tensor_ratio, "DRAM": means.dram_ratio}
    optional = [
        ("FP64", means.fp64_ratio, rules.stalled_pipes_below_ratio),
        ("FP32 or FP16", means.float_ratio, rules.stalled_pipes_below_ratio),
        ("Integer", means.integer_ratio, rules.stalled_integer_below_ratio),
    ]
    power_bound = means.stalled_power_below_ratio or rules.stalled_power_below_ratio
    return [
        _check("stalled", "Activity", means.activity_ratio, ">=", rules.stalled_from_ratio),
        *(_check("stalled", n, v, "<", rules.stalled_pipes_below_ratio) for n, v in pipes.items()),
        *(_check("stalled", n, v, "<", bound) for n, v, bound in optional if v is not None),
        _check("stalled", "Power / limit", means.power_ratio, "<", power_bound),
    ]


def _check(
    towards: str, name: str, value: float | None, comparison: Literal["<", ">="], threshold: float
) -> VerdictCheck:
    met = None if value is None else (value < threshold) == (comparison == "<")
    return VerdictCheck(towards, name, value, comparison, threshold, met)


def _ratio(value_percent: float | None) -> float | None:
    return None if value_percent is None else value_percent / 100
