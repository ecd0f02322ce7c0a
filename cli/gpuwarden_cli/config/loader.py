"""Reads the settings file and the environment, and explains what is wrong with them."""

import difflib
import math
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gpuwarden_cli.config.settings import Settings
from gpuwarden_common.errors import UserError
from gpuwarden_common.toml import read_toml
from gpuwarden_schemas import Secret

ENV_PREFIX = "GPUWARDEN_"
_NOT_SETTINGS = ("GPUWARDEN_PROMETHEUS_TOKEN", "GPUWARDEN_PROMETHEUS_URL")
"""Scripts around `replay` had these before there was a `[prometheus]` table to mistype."""
_SCHEMA = inspect.type_info(Settings)


def load_settings(
    path: Path | None = None,
    *,
    kafka: str | None = None,
    prometheus: str | None = None,
    env: Mapping[str, str] = os.environ,
) -> Settings:
    """Return the settings: the flags over the environment, over the file, over the defaults."""
    if path is None and env.get("GPUWARDEN_CONFIG"):
        path = Path(env["GPUWARDEN_CONFIG"])
    values = read_toml(path, "settings file", "--config") if path else {}
    _check(values, _SCHEMA, "", str(path))
    origins = {"": str(path)} if path else {}
    for variable in sorted(env):
        if keys := _keys_of(variable):
            place = _set(values, keys, _from_environment(variable, env[variable], keys))
            origins[place] = f"${variable}"
    if kafka is not None:
        origins[_set(values, ["kafka", "bootstrap"], kafka)] = "--kafka"
    if prometheus is not None:
        origins[_set(values, ["prometheus", "url"], prometheus)] = "--prometheus"
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise UserError(_error_message(error, values, origins)) from None


def _error_message(error: Exception, values: dict[str, Any], origins: dict[str, str]) -> str:
    """Name the setting, and whichever of the file and the variables gave it."""
    cause, place = _cause_and_place(error)
    if "[...]" in place:
        place = _with_entry_named(place, values)
    above = [key for key in origins if key and re.match(rf"{re.escape(key)}($|[.[])", place)]
    below = [key for key in origins if not key or key.startswith(f"{place}.")]
    origin = " with ".join(origins[key] for key in above[-1:] or below) or "settings"
    return f"{origin}: {place or 'a value'} is wrong: {_plain(cause)}."


def _cause_and_place(error: Exception) -> tuple[str, str]:
    cause, _, place = str(error).partition(" - at `$.")
    return cause, place.rstrip("`")


def _with_entry_named(place: str, values: dict[str, Any]) -> str:
    """msgspec leaves out which entry of a table is wrong, so try each alone."""
    keys = place.partition("[...]")[0].split(".")
    entries: Any = values
    for key in keys:
        name, _, position = key.partition("[")
        entries = entries[name][int(position[:-1])] if position else entries[name]
    for name, entry in list(entries.items()):
        entries.clear()
        entries[name] = entry
        try:
            msgspec.convert(values, Settings)
        except msgspec.ValidationError as error:
            if _cause_and_place(error)[1] == place:
                return place.replace("[...]", f".{name}", 1)
    return place


def _keys_of(variable: str) -> list[str] | None:
    """Return the setting that a variable names, as in GPUWARDEN_KAFKA__BOOTSTRAP."""
    if not variable.startswith(ENV_PREFIX) or variable in _NOT_SETTINGS:
        return None
    keys = variable.removeprefix(ENV_PREFIX).lower().split("__")
    if len(keys) > 1 or keys[0] in Settings.__struct_fields__:
        return keys
    # Kubernetes sets GPUWARDEN_PORT and the like for a Service of our name, and a secret may be
    # kept under any name. Only a setting that lacks its double underscore is surely a mistake.
    for path, kind in _paths(_SCHEMA, ""):
        if path.replace(".", "_") == keys[0] and not _fields(kind):
            meant = ENV_PREFIX + path.upper().replace(".", "__")
            raise UserError(f"${variable} is not a setting. Did you mean {meant}?")
    return None


def _from_environment(variable: str, text: str, keys: list[str]) -> object:
    kind = _SCHEMA
    for depth, key in enumerate(keys):
        kind = _field(kind, key, ".".join(keys[:depth]), f"${variable}")
    choices = _choices(kind)
    if any(_is_secret(choice) for choice in choices):
        return {"env": variable}
    value: object = text
    if not any(isinstance(choice, inspect.StrType) for choice in choices):
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            value = text
    _check(value, kind, ".".join(keys), f"${variable}")
    return value


def _set(values: dict[str, Any], keys: list[str], value: object) -> str:
    """Override one setting, and return its place."""
    place, kind = "", _SCHEMA
    for depth, key in enumerate(keys, 1):
        # A variable has neither case nor dashes, and must still find [alerts.webhook.ML-ops].
        key = next((known for known in values if known.lower().replace("-", "_") == key), key)
        place, kind = _join(place, key), _field(kind, key, place, "")
        if depth == len(keys):
            values[key] = value
        # A secret is in one place only, so a new one replaces the old.
        elif not isinstance(values.get(key), dict) or any(map(_is_secret, _choices(kind))):
            values[key] = {}
        values = values[key]
    return place


def _check(value: object, kind: inspect.Type, place: str, origin: str) -> None:
    """Refuse what msgspec would explain poorly: unknown keys and words, and bare secrets."""
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{origin}: {place} is {value}. Give a finite number.")
    takes_text = any(isinstance(choice, inspect.StrType) for choice in _choices(kind))
    for choice in _choices(kind):
        if _is_secret(choice) and not isinstance(value, dict) and not takes_text:
            raise UserError(
                f"{origin}: {place} is a secret, and does not belong in settings. "
                'Write { file = "PATH" } or { env = "NAME" }.'
            )
        if isinstance(choice, inspect.StructType | inspect.DictType) and isinstance(value, dict):
            for key, item in value.items():
                _check(item, _field(choice, key, place, origin), _join(place, key), origin)
        elif isinstance(choice, inspect.CollectionType) and isinstance(value, list):
            for position, item in enumerate(value):
                _check(item, choice.item_type, f"{place}[{position}]", origin)
        elif isinstance(choice, inspect.LiteralType) and isinstance(value, str):
            words = [str(word) for word in choice.values]
            if value not in words:
                raise UserError(
                    f"{origin}: {place} cannot be {value!r}. Did you mean "
                    f"{_nearest(value, words)!r}? It takes {', '.join(words)}."
                )


def _field(kind: inspect.Type, key: str, place: str, origin: str) -> inspect.Type:
    if isinstance(table := _choices(kind)[0], inspect.DictType):
        return table.value_type
    fields = _fields(kind)
    if key in fields:
        return fields[key]
    word, paths = _folded(key), [path for path, _ in _paths(_SCHEMA, "")]
    close = difflib.get_close_matches(word, fields, n=1, cutoff=0.5)
    elsewhere = [path for path in paths if path.rpartition(".")[2] == word]
    if elsewhere and not difflib.get_close_matches(word, fields, n=1, cutoff=0.8):
        nearest = elsewhere[0]
    elif close:
        nearest = _join(place, close[0])
    else:
        nearest = _nearest(_join(place, key), paths)
    raise UserError(f"{origin}: there is no setting {_join(place, key)}. Did you mean {nearest}?")


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    tables = [choice for choice in _choices(kind) if isinstance(choice, inspect.StructType)]
    return {field.encode_name: field.type for table in tables for field in table.fields}


def _paths(kind: inspect.Type, place: str) -> Iterable[tuple[str, inspect.Type]]:
    for key, field in _fields(kind).items():
        yield _join(place, key), field
        yield from _paths(field, _join(place, key))


def _choices(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _choices(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [choice for member in kind.types for choice in _choices(member)]
    return [kind]


def _is_secret(kind: inspect.Type) -> bool:
    return isinstance(kind, inspect.StructType) and kind.cls is Secret


def _nearest(word: str, words: Iterable[str]) -> str:
    spellings = {_folded(known): known for known in words}
    return spellings[difflib.get_close_matches(_folded(word), spellings, n=1, cutoff=0)[0]]


def _folded(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold()


def _join(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


def _plain(cause: str) -> str:
    words = {
        "float": "a number",
        "int": "a whole number",
        "str": "text",
        "bool": "true or false",
        "array": "a list in brackets",
        "object": "a table",
    }

    def spell(match: re.Match[str]) -> str:
        return " or ".join(
            words.get(name, name) for name in match[1].split(" | ") if name != "null"
        )

    cause = cause.replace("Object missing required field", "It needs")
    return re.sub(r"`([^`]*)`", spell, cause[:1].lower() + cause[1:])
