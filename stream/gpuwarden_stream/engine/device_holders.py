"""Who holds a device: the names in its sample, corrected, or failing those a guess."""

from gpuwarden_schemas import GpuSample, Holder, JobOutcome, Load, NodeFacts
from gpuwarden_stream.engine.device import FORMER_HOLDERS_MAX, Device
from gpuwarden_stream.engine.holder_names import Finished, Turns, is_replacement
from gpuwarden_stream.engine.holdings import UNKNOWN
from gpuwarden_stream.engine.sample_context import SampleContext
from gpuwarden_stream.engine.work import shows_a_holder


def holders_in(
    device: Device, load: Load, powered: bool, context: SampleContext
) -> tuple[Holder, ...]:
    """Return who holds the device, by this sample and the ones before it."""
    named = load.holders
    if named and named == device.reported and device.turns is None and not device.finished:
        return device.reported
    last = () if device.reported == UNKNOWN else device.reported
    if named and device.turns is None and is_replacement(last, named):
        device.turns = Turns.after(last, device.at_ms)
    if device.turns is not None and named is not None:
        named = device.turns.holders(named, context.at_ms, context.interval_ms)
        if device.turns.over:
            device.turns = None
    if named is None:
        named = last
    if device.finished:
        named = _without_finished(device, named, load, context)
    return named or (UNKNOWN if _seems_held(device, load, powered, context) else ())


def _without_finished(
    device: Device, named: tuple[Holder, ...], load: Load, context: SampleContext
) -> tuple[Holder, ...]:
    at_ms, grace_ms = context.at_ms, context.config.grace_ms
    # An outcome may overtake the samples that an agent holds, which are from before the end.
    ended = [each for each in device.finished if each.ended_at_ms <= at_ms]
    running = tuple(h for h in named if not any(each.matches(h) for each in ended))
    # Work that nobody else accounts for comes from a new holder with the same name.
    reused = not running and shows_a_holder(load, device.gpu_util_in(load))
    for each in device.finished:
        if load.holders is None or any(map(each.matches, named)):
            each.listed_at_ms = at_ms
    device.finished = tuple(
        each
        for each in device.finished
        if at_ms - each.listed_at_ms <= grace_ms
        and not (reused and at_ms > each.ended_at_ms + grace_ms)
    )
    return running if device.finished else named


def _seems_held(device: Device, load: Load, powered: bool, context: SampleContext) -> bool:
    """Whether the readings suggest a holder, though nothing names one."""
    config, guessed = context.config, device.reported == UNKNOWN
    if _holds_memory(load, config.rules.held_from_mib):
        return True
    memory_unknown = load.memory_used_mib is None
    if (powered and device.instance is None) or shows_a_holder(load, device.gpu_util_in(load)):
        # Counters lag, so the work on an emptied device is that of the holder that just left.
        just_left = device.holdings or device.former_holders
        return memory_unknown or guessed or load.services_only or not just_left
    if memory_unknown and load.holders is None:
        return guessed or not (device.earlier_samples or device.account.samples)
    active_ms = device.assessment.last_active_ms
    pausing = active_ms is not None and context.at_ms - active_ms <= config.grace_ms
    return guessed and pausing and (memory_unknown or load.services_only)


def _holds_memory(load: Load, held_from_mib: float) -> bool:
    """Whether memory is in use, beyond what the driver reserves and older sources count as used."""
    used = load.memory_used_mib
    if used is None or used < held_from_mib or load.services_only:
        return False
    reserved = load.memory_reserved_mib if isinstance(load, GpuSample) else None
    return reserved is None or abs(used - reserved) >= held_from_mib


def note_outcome(
    device: Device, outcome: JobOutcome, facts: NodeFacts | None, grace_ms: int
) -> None:
    """Stop counting a holder that has ended, even one so brief that no sample named it yet."""
    ended = Finished(outcome.holder, outcome.ended_at_ms, device.at_ms)
    # An outcome may be repeated after another holder has taken the name.
    taken = device.memory_used_mib and any(
        ended.matches(each.holder) and each.since_ms > outcome.ended_at_ms
        for each in device.holdings
    )
    if not taken and not (facts is not None and ended.runs_again(facts, grace_ms)):
        others = (each for each in device.finished if each.holder != ended.holder)
        device.finished = (*others, ended)[-FORMER_HOLDERS_MAX:]


def note_facts(device: Device, facts: NodeFacts, grace_ms: int) -> None:
    device.finished = tuple(f for f in device.finished if not f.runs_again(facts, grace_ms))
