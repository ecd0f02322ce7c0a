"""The replay report as one HTML page. The markup and the wording are in report.html."""

from pathlib import Path

from gpuwarden_cli.output.report import report_notes
from gpuwarden_common import text
from gpuwarden_common.errors import UserError
from gpuwarden_sinks.backtest.report_models import ReportData
from gpuwarden_sinks.fleet.incident_index import STRAGGLER

_FORMATTERS = (text.cents, text.counted, text.duration, text.hours, text.minute, text.percent)


def check_writable(path: Path) -> None:
    """Refuse before a long replay, and leave the file as it is."""
    try:
        existed = path.exists()
        # `--html a.csv b.csv` must not destroy a recording.
        if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"--html would overwrite {path}. Give a name that ends in .html.")
        path.open("a").close()
        if not existed:
            path.resolve().unlink()
    except OSError as error:
        raise _unwritable(path, error) from None


def write_html(report: ReportData, path: Path) -> None:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader("gpuwarden_cli", "output"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {each.__name__: each for each in (*_FORMATTERS, text.printable)}
    page = templates.get_template("report.html").render(
        report=report, notes=report_notes(report), straggler=STRAGGLER
    )
    try:
        # ASCII, with character references, survives a mail program that changes the encoding.
        path.write_text(page, encoding="ascii", errors="xmlcharrefreplace")
    except OSError as error:
        raise _unwritable(path, error) from None


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {path}: {error.strerror}. Give --html another file.")
