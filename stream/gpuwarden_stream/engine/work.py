"""What one sample says about work, and when a device that had worked has stopped."""

from typing import Final

from gpuwarden_common.signs import STOPPED_AFTER_MS, WORK_FROM_RATIO
from gpuwarden_schemas import Load
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.engine.stored import Stored, written_often

STREAMING_BYTES_PER_SECOND: Final = 500e6
"""A kernel that looks hung is not, if this much passes between the device and its host."""

_WORKING_WATTS_MIN: Final = 45
"""Small cards, such as the T4 and L4, draw half their limit merely to hold a context."""
_SMALL_CARD_WATTS_MAX: Final = 150
_WORKING_WATTS_WITH_NO_LIMIT: Final = 200
"""Only the largest GPUs draw this much at rest, and the table of models has their limits."""
_HOLDER_FROM_RATIO: Final = 0.05
_PAUSE_REMEMBERED_MS: Final = 900_000


@written_often
class Progress(Stored):
    """Whether a device that has done real work for its holders is still doing it."""

    quiet_since_ms: int | None = None
    stopped: bool = False
    resumed_at_ms: int = 0
    """When the last pause of a minute or more ended."""
    was_powered: bool = False

    def note_quiet(self, at_ms: int) -> bool:
        """Take in a sample with no real work. Return whether to publish at once.

        A holder that paused lately is likely to be pausing again. It gets twice as long, and the
        change goes out with the next heartbeat, so that pauses add no traffic.
        """
        if self.quiet_since_ms is None:
            self.quiet_since_ms = at_ms
        if self.stopped:
            return False
        pauses = self.quiet_since_ms - self.resumed_at_ms < _PAUSE_REMEMBERED_MS
        self.stopped = at_ms - self.quiet_since_ms >= STOPPED_AFTER_MS * (2 if pauses else 1)
        return self.stopped and not pauses

    def note_resumed(self, quiet_since_ms: int, at_ms: int) -> bool:
        """Take in the first sample with real work after some without. Return whether to publish."""
        publish = self.stopped and quiet_since_ms - self.resumed_at_ms >= _PAUSE_REMEMBERED_MS
        if at_ms - quiet_since_ms >= STOPPED_AFTER_MS:
            self.resumed_at_ms = at_ms
        self.quiet_since_ms, self.stopped = None, False
        return publish


def working_watts(limit_watts: float | None, rules: Rules) -> float:
    """Return the power from which a GPU works, whatever its counters say."""
    if not limit_watts:
        return _WORKING_WATTS_WITH_NO_LIMIT
    watts = limit_watts * rules.stuck_power_from_ratio
    return watts if watts > _WORKING_WATTS_MIN else _WORKING_WATTS_MIN


def hung_below_ratio(limit_watts: float | None, rules: Rules) -> float:
    """Return the share of its limit that a hung GPU stays under. A small card rests above 35%."""
    if rules.stalled_power_below_ratio and limit_watts and limit_watts <= _SMALL_CARD_WATTS_MAX:
        working_ratio = working_watts(limit_watts, rules) / max(limit_watts, 1.0)
        return max(working_ratio, rules.stalled_power_below_ratio)
    return rules.stalled_power_below_ratio


def shows_work(load: Load, gpu_util_percent: float | None, rules: Rules) -> bool:
    """Whether any reading other than activity and power shows the least sign of work."""
    return (
        bool(gpu_util_percent or load.encoder_percent or load.decoder_percent)
        or (load.sm_ratio or 0.0) >= WORK_FROM_RATIO
        or (load.tensor_ratio or 0.0) >= WORK_FROM_RATIO
        or (load.dram_ratio or 0.0) >= WORK_FROM_RATIO
        or _transfers(load, rules.transfer_from_bytes_per_second)
    )


def shows_a_holder(load: Load, gpu_util_percent: float | None) -> bool:
    """Whether there is more work than a display server or a monitoring daemon would do."""
    activity = (gpu_util_percent or 0.0) / 100 if load.engine_ratio is None else load.engine_ratio
    video = max(load.encoder_percent or 0.0, load.decoder_percent or 0.0) / 100
    return max(activity, load.sm_ratio or 0.0, video) >= _HOLDER_FROM_RATIO


def only_spins(
    load: Load,
    power_ratio: float | None,
    limit_watts: float | None,
    was_powered: bool,
    rules: Rules,
) -> bool:
    """Whether a sample that looks fully busy shows no arithmetic, as `stalled` does of a window.

    Without profiling counters, the only sign is power that has fallen from a working level.
    """
    bound = rules.stalled_pipes_below_ratio
    if load.tensor_ratio is None or load.dram_ratio is None:
        if not (was_powered and power_ratio and power_ratio < rules.stalled_power_below_ratio):
            return False
    elif (power_ratio or 0.0) >= hung_below_ratio(limit_watts, rules):
        return False
    pipes = load.dram_ratio, load.tensor_ratio, load.fp64_ratio, load.fp32_ratio, load.fp16_ratio
    return not (
        any(ratio is not None and ratio >= bound for ratio in pipes)
        or (load.integer_ratio or 0.0) >= rules.stalled_integer_below_ratio
        or load.encoder_percent
        or load.decoder_percent
        or _transfers(load, STREAMING_BYTES_PER_SECOND)
    )


def _transfers(load: Load, bytes_per_second: float) -> bool:
    sent, received = load.pcie_tx_bytes_per_second, load.pcie_rx_bytes_per_second
    return (sent or 0.0) >= bytes_per_second or (received or 0.0) >= bytes_per_second
