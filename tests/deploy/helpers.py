import re
import shutil

import yaml
from typer.main import get_command

from gpuwarden_cli.main import build_app
from tests.support.chart import CHART, DEPLOY

ROOT = DEPLOY.parent
ALERTS = CHART / "files" / "alerts.yaml"


def documents(path):
    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


def alert_rules():
    return [
        rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]
    ]


def metrics_in(expression):
    return set(re.findall(r"\bgpuwarden_\w+", expression))


def parse_arguments(name, *arguments):
    """Return the options as the real command reads them, without running it."""
    return get_command(build_app(name)).commands[name].make_context(name, list(arguments)).params


def copy_build_context(folder):
    """Copy what .dockerignore lets into an image."""
    folder.mkdir()
    for name in re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder)
    return folder
