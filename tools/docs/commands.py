"""The command reference, from the same objects as `--help`."""

from collections.abc import Iterator
from typing import Any

import typer

from gpuwarden_cli.main import PANELS, build_app
from tools.docs.markdown import table


def reference() -> str:
    root: Any = typer.main.get_command(build_app())
    sections = []
    for panel, names in PANELS.items():
        rows = [row for name in names for row in _rows(name, root.commands[name])]
        sections += [f"## {panel}", table(("Command", "Does", "Options"), rows)]
    return "\n\n".join(sections)


def _rows(name: str, command: Any) -> Iterator[tuple[str, str, str]]:
    if hasattr(command, "commands"):
        for word, inner in command.commands.items():
            yield from _rows(f"{name} {word}", inner)
        return
    arguments = [p.metavar for p in command.params if p.param_type_name == "argument"]
    options = [p for p in command.params if p.param_type_name == "option" and p.name != "config"]
    usage = " ".join([name, *arguments])
    yield f"`{usage}`", command.help.partition("\n\n")[0], ", ".join(map(_option, options))


def _option(option: Any) -> str:
    if option.is_flag:
        return f"`{option.opts[0]}`"
    value = option.metavar or "|".join(getattr(option.type, "choices", "N"))
    return f"`{option.opts[0]} {value}`" + (
        "" if option.default in (None, "") else f" ({option.default})"
    )
