"""The public names that today's code offers, in the form of `v1/public-names.json`."""

import inspect
import json
from pathlib import Path
from typing import get_args

import typer

import gpuwarden_schemas
from gpuwarden_cli.main import build_app
from tools.docs.metrics import families

CHART_SCHEMA = Path(__file__).parents[2] / "deploy" / "chart" / "values.schema.json"


def python_names():
    for name in gpuwarden_schemas.__all__:
        yield name
        value = getattr(gpuwarden_schemas, name)
        yield from (f"{name}: {getattr(one, '__name__', one)}" for one in get_args(value))
        if inspect.isfunction(value):
            yield from _parameters(name, value)
        elif inspect.isclass(value):
            yield from _parameters(name, value)
            for member in (member for member in dir(value) if not member.startswith("_")):
                yield f"{name}.{member}"
                if inspect.isfunction(method := getattr(value, member)):
                    yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"{name}({parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) is optional"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) is at position {place}"


def commands(command=None, name="gpuwarden"):
    command = command or typer.main.get_command(build_app())
    yield name
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{name} ARGUMENT_{place}" for place in range(1, len(arguments) + 1))
    for option in (p for p in command.params if p.param_type_name == "option"):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"{name} {flag}"
            yield from (f"{name} {flag} {choice}" for choice in getattr(option.type, "choices", ()))
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def metrics():
    for daemon, offered in families().items():
        for family in offered:
            yield f"{daemon} {family.type} {family.name}"
            yield from (f"{daemon} {family.name}{{{label}}}" for label in family.labels)


def chart_values():
    root = json.loads(CHART_SCHEMA.read_bytes())

    def below(schema, path):
        if "$ref" in schema:
            yield from below(root["definitions"][schema["$ref"].rpartition("/")[2]], path)
        for inner in (*schema.get("anyOf", ()), schema.get("items")):
            if isinstance(inner, dict):
                yield from below(inner, path)
        if isinstance(inner := schema.get("additionalProperties"), dict):
            yield from below(inner, (*path, "NAME"))
        for name, inner in schema.get("properties", {}).items():
            yield ".".join((*path, name))
            yield from below(inner, (*path, name))

    return below(root, ())


OFFERED = {"python": python_names, "commands": commands, "metrics": metrics, "chart": chart_values}
