"""One module for each command. Each has a function `command`, or a Typer `app`."""
