"""Where the names in a sample mislead: sharers that show in turn, and holders that finished."""

from typing import Final

from msgspec.structs import replace

from gpuwarden_common.limits import HOLDERS_PER_DEVICE_MAX
from gpuwarden_schemas import Holder, NodeFacts
from gpuwarden_stream.engine.holdings import same_holder
from gpuwarden_stream.engine.stored import Stored

_ROUNDS_MISSED_MAX: Final = 6
"""The label may pick a sharer at random. One that is still there rarely misses so many rounds."""
_TURN_MS_MIN: Final = 15_000
"""An exporter keeps a label until it collects again, however often it is scraped."""
_RETURNS_TO_CONFIRM: Final = 2
"""A single return may follow one wrong label."""


class Turn(Stored):
    holder: Holder
    named_at_ms: int
    shares: bool = False


class Turns(Stored):
    """The holders that were named lately, on a device where one name has replaced another.

    An exporter labels a time-sliced GPU with only one of its sharers in each scrape. Names that
    keep coming back in each other's place are therefore holders at the same time.
    """

    named: tuple[Holder, ...]
    turns: list[Turn]
    returns: int = 0
    patience_ms: int = 0

    @classmethod
    def after(cls, named: tuple[Holder, ...], at_ms: int) -> "Turns":
        return cls(named, [Turn(holder, at_ms) for holder in named])

    def holders(
        self, named: tuple[Holder, ...], at_ms: int, interval_ms: int
    ) -> tuple[Holder, ...]:
        """Take in the names of a sample, and return them with their unnamed sharers."""
        self.patience_ms = _ROUNDS_MISSED_MAX * len(self.turns) * max(interval_ms, _TURN_MS_MIN)
        turns = {t.holder: t for t in self.turns if at_ms - t.named_at_ms <= self.patience_ms}
        replaced = is_replacement(self.named, named)
        for holder in named:
            turn = turns.setdefault(holder, Turn(holder, at_ms))
            if replaced and holder not in self.named and turn.named_at_ms < at_ms:
                self.returns += 1
                for other in turns.values():
                    other.shares |= other.named_at_ms >= turn.named_at_ms
            turn.named_at_ms = at_ms
        self.named, self.turns = named or self.named, list(turns.values())[-HOLDERS_PER_DEVICE_MAX:]
        if not named or self.returns < _RETURNS_TO_CONFIRM:
            return named
        return tuple(turn.holder for turn in self.turns if turn.shares or turn.named_at_ms == at_ms)

    @property
    def over(self) -> bool:
        return len(self.turns) <= len(self.named)

    def may_return(self, holder: Holder, now_ms: int) -> bool:
        lately = (turn for turn in self.turns if now_ms - turn.named_at_ms <= self.patience_ms)
        return any(same_holder(turn.holder, holder) for turn in lately)


def is_replacement(before: tuple[Holder, ...], after: tuple[Holder, ...]) -> bool:
    """Whether one name went and another came at once."""
    return before != after and not set(before) <= set(after) and not set(after) <= set(before)


class Finished(Stored):
    """A holder with an outcome. The kubelet may list a finished pod until the pod is deleted."""

    holder: Holder
    ended_at_ms: int
    listed_at_ms: int

    def matches(self, holder: Holder) -> bool:
        return same_holder(self.holder, holder)

    def runs_again(self, facts: NodeFacts, grace_ms: int) -> bool:
        """Whether the scheduler has a new pod of this name, or has started the job once more."""
        nameless = replace(self.holder, uid="")
        return any(
            same_holder(each.holder, nameless)
            and (not self.matches(each.holder) or facts.at_ms > self.ended_at_ms + grace_ms)
            for each in facts.holders
        )
