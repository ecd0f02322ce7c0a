"""The settings reference, from the types that the loader checks against."""

import json
from collections.abc import Iterator

import msgspec
from msgspec import inspect

from gpuwarden_cli.config.settings import Settings
from gpuwarden_schemas import Secret
from tools.docs.markdown import code, table

_HEADS = ("Setting", "Type", "Default", "Meaning")
# Listed apart, so that nobody has to wonder whether to tune them.
_ADVANCED = (
    "alerts.alertmanager.NAME.resend_seconds",
    "cluster_agent.debounce_seconds",
    "cluster_agent.repeat_seconds",
    "fragmentation.refresh_seconds",
    "prices.refresh_seconds",
    "stream.tick_seconds",
)
_ABOUT_ADVANCED = (
    "You should not need to change these. They set internal timers, and exist mainly so that\n"
    "tests can run faster than real time."
)

_Row = tuple[str, ...]


def reference() -> str:
    advanced: dict[str, _Row] = {}
    sections = list(_sections(inspect.type_info(Settings), "", "Top level", advanced))
    rows = [(f"`{path}`", *advanced[path]) for path in _ADVANCED]
    return "\n\n".join([*sections, "## Advanced settings", _ABOUT_ADVANCED, table(_HEADS, rows)])


def _sections(
    section: inspect.Type, place: str, heading: str, advanced: dict[str, _Row]
) -> Iterator[str]:
    """Yield the text of a table of settings and those inside it. Advanced rows go to `advanced`."""
    assert isinstance(section, inspect.StructType)
    rows, inner = [], []
    for field in section.fields:
        kind, about = _unwrapped(field.type)
        path = f"{place}.{field.name}".lstrip(".")
        if isinstance(kind, inspect.StructType) and kind.cls is not Secret:
            inner.append((kind, path, f"`[{path}]`"))
        elif isinstance(named := getattr(kind, "value_type", None), inspect.StructType):
            inner.append((named, f"{path}.NAME", f"`[{path}.NAME]`"))
        elif isinstance(listed := getattr(kind, "item_type", None), inspect.StructType):
            inner.append((listed, path, f"`[[{path}]]`"))
        elif not about:
            raise ValueError(f"The setting {path} has no about().")
        elif path in _ADVANCED:
            advanced[path] = (_type(kind), _default(field), about)
        else:
            rows.append((f"`{field.name}`", _type(kind), _default(field), about))
    yield f"### {heading}"
    yield (section.cls.__doc__ or "").partition("\n")[0]
    yield table(_HEADS, rows)
    for arguments in inner:
        yield from _sections(*arguments, advanced)


def _unwrapped(kind: inspect.Type) -> tuple[inspect.Type, str]:
    if isinstance(kind, inspect.Metadata):
        return kind.type, (kind.extra_json_schema or {}).get("description", "")
    return kind, ""


def _type(kind: inspect.Type) -> str:
    match kind := _unwrapped(kind)[0]:
        case inspect.UnionType():
            return " or ".join(_type(t) for t in kind.types if not isinstance(t, inspect.NoneType))
        case inspect.LiteralType():
            return code(map(str, kind.values))
        case inspect.IntType():
            return "whole number" + _bounds(kind)
        case inspect.FloatType():
            return "number" + _bounds(kind)
        case inspect.CollectionType():
            return f"list of {_type(kind.item_type)}"
        case inspect.TupleType():
            return f"list of {len(kind.item_types)} numbers"
        case inspect.DictType():
            return f"table of {_type(kind.value_type)}"
        case inspect.StructType():
            return "[secret](#secrets)"
    return {inspect.StrType: "text", inspect.BoolType: "boolean"}[type(kind)]


def _bounds(kind: inspect.IntType | inspect.FloatType) -> str:
    limits = {"from": kind.ge, "over": kind.gt, "to": kind.le, "to under": kind.lt}
    return "".join(f" {word} {limit:,.10g}" for word, limit in limits.items() if limit is not None)


def _default(field: inspect.Field) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "" if value in (None, "", (), {}) else f"`{json.dumps(value)}`"
