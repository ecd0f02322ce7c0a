"""The `gpuwarden` command."""

import importlib
import io
import os
import sys
from typing import Annotated

import typer

from gpuwarden_common.errors import UserError
from gpuwarden_common.text import printable

PANELS = {
    "Try it": ("demo", "replay", "doctor"),
    "Ask": (
        "status",
        "explain",
        "incidents",
        "cost",
        "insights",
        "diag",
        "fragmentation",
        "export",
    ),
    "Act": ("ack", "silence", "quarantine", "reclaim"),
    "Run": ("run", "agent", "cluster-agent", "stream", "serve", "backup"),
}


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gpuwarden"))
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Find GPUs that are held but idle, failing, or free in a shape that nobody can use."""


def build_app(wanted: str | None = None) -> typer.Typer:
    """Return the application. Loading only the `wanted` command keeps the node agent small."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    panels = {name: panel for panel, names in PANELS.items() for name in names}
    for name in [wanted] if wanted and wanted in panels else panels:
        module = importlib.import_module(f"gpuwarden_cli.commands.{name.replace('-', '_')}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name, rich_help_panel=panels[name])
        else:
            app.command(name, rich_help_panel=panels[name])(module.command)
    return app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="gpuwarden")
    except UserError as error:
        sys.exit(f"gpuwarden: {printable(str(error))}")
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would complain again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
