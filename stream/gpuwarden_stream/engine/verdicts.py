"""The verdict on a full window."""

from gpuwarden_schemas import Reason, Verdict
from gpuwarden_stream.engine.config import Thresholds
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.engine.window import (
    ACTIVITY,
    DECODER,
    DRAM,
    ENCODER,
    FLOAT,
    FP64,
    GPU_UTIL,
    INTEGER,
    POWER,
    SM,
    TENSOR,
    TRANSFER,
    TRANSFER_UNIT,
    UNCOUNTED,
    Averages,
)
from gpuwarden_stream.engine.work import STREAMING_BYTES_PER_SECOND, hung_below_ratio


def judge(
    means: Averages,
    from_engine: bool,
    limit_watts: float | None,
    thresholds: Thresholds,
    rules: Rules,
) -> tuple[Verdict, Reason]:
    """Return the verdict on a device that has been held for a whole window."""
    activity = means.ratio(ACTIVITY)
    if activity is None or means.observed_ms < rules.observed_ratio_min * thresholds.window_ms:
        return "unknown", "too_few_readings"
    if activity < thresholds.idle_below_ratio:
        return _judge_low_activity(means, from_engine, thresholds.idle_below_ratio, rules)
    if activity >= rules.stalled_from_ratio and _does_no_arithmetic(means, limit_watts, rules):
        return "stalled", "no_arithmetic"
    return "busy", "active"


def _judge_low_activity(
    means: Averages, from_engine: bool, threshold: float, rules: Rules
) -> tuple[Verdict, Reason]:
    # Low engine activity with high GPU util means either a polling loop or a stuck counter.
    doubted = from_engine and _reaches(means, GPU_UTIL, rules.spinning_from_percent / 100)
    if any(_reaches(means, signal, threshold) for signal in (SM, TENSOR, DRAM)):
        return "busy", "stuck_counter" if doubted else "other_work"
    if _reaches(means, ENCODER, threshold) or _reaches(means, DECODER, threshold):
        return "busy", "other_work"
    if _reaches(means, UNCOUNTED, threshold):
        return "unknown", "stuck_counter"
    if not doubted:
        return "idle", "below_threshold"
    power = means.ratio(POWER)
    stuck = means.ratio(ACTIVITY) == 0 if power is None else power >= rules.stuck_power_from_ratio
    return ("unknown", "stuck_counter") if stuck else ("idle", "spinning")


def _does_no_arithmetic(means: Averages, limit_watts: float | None, rules: Rules) -> bool:
    bound = rules.stalled_pipes_below_ratio
    return (
        _known_below(means, POWER, hung_below_ratio(limit_watts, rules))
        and _known_below(means, TENSOR, bound)
        and _known_below(means, DRAM, bound)
        and not any(_reaches(means, signal, bound) for signal in (FP64, FLOAT, ENCODER, DECODER))
        and not _reaches(means, INTEGER, rules.stalled_integer_below_ratio)
        and not _reaches(means, TRANSFER, STREAMING_BYTES_PER_SECOND / TRANSFER_UNIT)
    )


def _reaches(means: Averages, signal: int, bound: float) -> bool:
    mean = means.ratio(signal)
    return mean is not None and mean >= bound


def _known_below(means: Averages, signal: int, bound: float) -> bool:
    mean = means.ratio(signal)
    return mean is not None and mean < bound
