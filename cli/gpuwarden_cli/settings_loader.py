"""Reads the settings file and the environment, and explains what is wrong with them."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from gpuwarden_cli.settings import Settings
from gpuwarden_schemas import Secret
from gpuwarden_schemas._internal.errors import UserError

ENV_PREFIX = "GPUWARDEN_"
_FILE_BYTES_MAX = 4 << 20
_SCHEMA = inspect.type_info(Settings)


def load_settings(
    path: Path | None = None, *, kafka: str | None = None, env: Mapping[str, str] = os.environ
) -> Settings:
    """Return the settings: `--kafka` over the environment, over the file, over the defaults."""
    if path is None and env.get("GPUWARDEN_CONFIG"):
        path = Path(env["GPUWARDEN_CONFIG"])
    values = _read(path) if path else {}
    _check(values, _SCHEMA, "", str(path))
    origins: dict[str, str] = {}
    for variable in sorted(env):
        if keys := _keys_of(variable):
            _set(values, keys, _from_environment(variable, env[variable], keys))
            origins[".".join(keys)] = f"${variable}"
    if kafka is not None:
        _set(values, ["kafka", "bootstrap"], kafka)
        origins["kafka.bootstrap"] = "--kafka"
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        cause, _, place = str(error).partition(" - at `$.")
        place = place.rstrip("`")
        origin = origins.get(place) or path or "settings"
        raise UserError(f"{origin}: {place or 'a value'} is wrong: {_plain(cause)}.") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
        if len(data) > _FILE_BYTES_MAX:
            raise UserError(f"{path} is over 4 MiB. Check that --config names the settings file.")
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}. Mend that line.") from None


def _keys_of(variable: str) -> list[str] | None:
    """Return the setting that a variable names, as in GPUWARDEN_KAFKA__BOOTSTRAP."""
    if not variable.startswith(ENV_PREFIX):
        return None
    keys = variable.removeprefix(ENV_PREFIX).lower().split("__")
    # Kubernetes sets GPUWARDEN_PORT and the like for a Service of our name. They are not ours.
    return keys if len(keys) > 1 or keys[0] in Settings.__struct_fields__ else None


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


def _set(values: dict[str, Any], keys: list[str], value: object) -> None:
    for key in keys[:-1]:
        if not isinstance(values.get(key), dict):
            values[key] = {}
        values = values[key]
    values[keys[-1]] = value


def _check(value: object, kind: inspect.Type, place: str, origin: str) -> None:
    """Refuse what msgspec would explain poorly: unknown keys and words, and bare secrets."""
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"{origin}: {place} is {value}. Give a finite number.")
    for choice in _choices(kind):
        if _is_secret(choice) and not isinstance(value, dict):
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
    close = difflib.get_close_matches(key, fields, n=1, cutoff=0.5)
    elsewhere = [path for path in _paths(_SCHEMA, "") if path.rpartition(".")[2] == key]
    if elsewhere and not difflib.get_close_matches(key, fields, n=1, cutoff=0.8):
        nearest = elsewhere[0]
    elif close:
        nearest = _join(place, close[0])
    else:
        nearest = _nearest(_join(place, key), _paths(_SCHEMA, ""))
    raise UserError(f"{origin}: there is no setting {_join(place, key)}. Did you mean {nearest}?")


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    tables = [choice for choice in _choices(kind) if isinstance(choice, inspect.StructType)]
    return {field.encode_name: field.type for table in tables for field in table.fields}


def _paths(kind: inspect.Type, place: str) -> Iterable[str]:
    for key, field in _fields(kind).items():
        yield _join(place, key)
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
    return difflib.get_close_matches(word, list(words), n=1, cutoff=0)[0]


def _join(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


def _plain(cause: str) -> str:
    words = {
        "float": "a number",
        "int": "a whole number",
        "str": "text",
        "bool": "true or false",
        "array": "a list",
        "object": "a table",
    }

    def spell(match: re.Match[str]) -> str:
        return " or ".join(
            words.get(name, name) for name in match[1].split(" | ") if name != "null"
        )

    return re.sub(r"`([^`]*)`", spell, cause[:1].lower() + cause[1:])
