"""Seeded messages, drawn from the schemas' own types with a liking for their limits."""

from random import Random

import msgspec
from msgspec import inspect as types

from gpuwarden_schemas import (
    Acknowledgement,
    Demand,
    GpuSample,
    JobOutcome,
    NodeFacts,
    NodeSample,
    Tick,
)
from tests.support.messages import START_MS

_KINDS = [
    (kind, types.type_info(kind))
    for kind in (*[NodeSample] * 4, NodeFacts, NodeFacts, JobOutcome, Acknowledgement, Demand, Tick)
]
_GPU_FIELDS = types.type_info(GpuSample).fields
_WORDS = ("", "a", "b", "/", "a/b", "\0\x1b[2J'\"{0}%s", "\U0010ffff" * 512, "9" * 512)
_MEANINGFUL = ("0g.5gb", "1g.5gb", "99g.", "reset", "prometheus", "nvidia.com/gpu", "NVIDIA H100")


def messages(seed, count):
    """Yield the time and a message. Samples repeat with small changes, so that windows fill."""
    random, now_ms, last = Random(seed), START_MS, {}
    for _ in range(count):
        now_ms += random.choice((0, 1, 5_000, 5_000, 10_000))
        kind, info = random.choice(_KINDS)
        value = _draw(info, random)
        node = random.choice(("n1", "n1", "n2", "\0/" * 256))
        if kind is NodeSample and node in last and random.random() < 0.8:
            value = last[node]
            for each in value["gpus"]:
                field = random.choice(_GPU_FIELDS)
                each[field.name] = _draw(field.type, random)
        elif kind is NodeSample:
            last[node] = value
        value = value | {"cluster": "default", "node": node}
        if random.random() < 0.95:
            value |= {"at_ms": now_ms, "ended_at_ms": now_ms, "interval_ms": 10_000}
            value |= {"sent_at_ms": now_ms, "source_problem": None, "removed": False}
            value |= {"agent_id": "", "catching_up": False}
        if tag := kind.__struct_config__.tag:
            value["type"] = tag
        yield now_ms, msgspec.json.decode(msgspec.json.encode(value), type=kind)


def _draw(info, random):
    match info:
        case types.StructType(fields=fields):
            chosen = [field for field in fields if field.required or random.random() < 0.5]
            return {field.name: _draw(field.type, random) for field in chosen}
        case types.UnionType(types=options):
            return _draw(options[0] if random.random() < 0.8 else options[-1], random)
        case types.VarTupleType(item_type=item):
            return [_draw(item, random) for _ in range(random.choice((0, 1, 1, 2, 3)))]
        case types.DictType(key_type=key, value_type=value):
            return {_draw(key, random): _draw(value, random) for _ in range(random.randrange(3))}
        case types.StrType(min_length=least):
            words = random.choice((_WORDS[1:3], _WORDS[1:3], _WORDS, _MEANINGFUL))
            return random.choice([word for word in words if word or not least])
        case types.IntType() | types.FloatType():
            return _number(info, random)
        case types.LiteralType(values=values):
            return random.choice(values)
        case types.BoolType():
            return random.random() < 0.3
        case types.NoneType():
            return None
    raise TypeError(f"Teach this generator to draw {info}")


def _number(info, random):
    least = info.ge if info.ge is not None else 5e-324 if info.gt == 0 else -(2**70)
    most = 2**70 if info.le is None else info.le
    between = (0, 1, 2, 31, 48, 79, 2**31, 2**53)
    if isinstance(info, types.FloatType):
        between = (0, 5e-324, 1e-9, 0.02, 0.5, 1, 90, 2000)
    return random.choice([n for n in (least, most, most, *between) if least <= n <= most])
