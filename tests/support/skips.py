"""A pytest plugin that keeps CI from passing by skipping.

Where CI is set, a skip is a failure unless its reason says one of these:

    pytest.skip("needs a GPU: NVML finds no device")
    pytest.skip("needs Docker: no engine answers")
    pytest.skip("needs recordings: the folder is absent")

A test that lacks a program (ProgramMissing) is skipped with the remedy, and so fails in CI.
"""

import os
import re
from collections.abc import Generator
from typing import TypeVar

import pytest

from tests.support.programs import ProgramMissing

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)

_EXCUSED = re.compile(r"\bneeds (an? )?((real|NVIDIA) )?(GPU|Docker|recording)s?\b", re.IGNORECASE)


# Outermost, so that pytest has already told expected failures from skips.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.excinfo and call.excinfo.errisinstance(ProgramMissing):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, str(call.excinfo.value))
    return _judged(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return _judged((yield))


def _judged(report: Report) -> Report:
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if in_ci and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not _EXCUSED.search(reason):
            report.outcome = "failed"
            report.longrepr = (
                f"{reason}\nIn CI a test may be skipped only with a reason that says "
                "'needs a GPU', 'needs Docker' or 'needs recordings'."
            )
    return report
