"""The report's notes on what was a guess, or could not be judged."""

from collections import defaultdict

from gpuwarden_common.caveats import CAVEATS, GUESSED_HOLDER
from gpuwarden_common.text import counted
from gpuwarden_schemas import NodeState
from gpuwarden_sinks.api.evidence import caveats_of

_GUESSED = CAVEATS[GUESSED_HOLDER]


class CaveatNotes:
    """Keeps each device's caveats from when it was last held, and whether a holder was guessed.

    Earlier states do not count, because some readings are missing just after a start.
    """

    def __init__(self) -> None:
        self._devices: dict[tuple[str, str, int | None], tuple[str, list[str]]] = {}

    def on_node(self, _: NodeState | None, node: NodeState | None) -> None:
        if node is None:
            return
        for device in node.devices:
            key = node.key, device.uuid, device.instance
            # A failed GPU's lack of readings is its fault, and says nothing about the source.
            if key not in self._devices or (device.holdings and device.health != "CRIT"):
                guessed = key in self._devices and _GUESSED in self._devices[key][1]
                name = f"{node.node}:{device.uuid if device.index is None else device.index}"
                sentences = dict.fromkeys([_GUESSED] * guessed + caveats_of(device))
                self._devices[key] = name, list(sentences)

    def notes(self) -> list[str]:
        names = defaultdict(list)
        for name, sentences in sorted(self._devices.values()):
            for sentence in sentences:
                names[sentence].append(name)
        return [f"On {_some(devices)}: {sentence}" for sentence, devices in names.items()]


def _some(names: list[str]) -> str:
    return f"{counted(len(names), 'device')}, such as {names[0]}" if names[1:] else names[0]
