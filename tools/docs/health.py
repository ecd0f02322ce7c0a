"""The health tables of the rules page and the runbook, from the tables that the engine uses."""

from collections.abc import Iterable
from itertools import groupby

from gpuwarden_common import xids
from gpuwarden_common.findings import HEALTH_RANK
from gpuwarden_common.health_causes import CAUSES, XID, XID_OF_UNKNOWN_AGE, Cause, Clears, advice
from gpuwarden_stream.engine.gpu_models import MODELS
from tools.docs.markdown import table

_CLEARED_BY = {
    Clears.RESET: "a reset",
    Clears.ACK: "`gpuwarden ack`",
    Clears.READING: "a normal reading",
    Clears.ANSWERING: "15 minutes of answers",
    Clears.COOLING: "5 minutes unthrottled and at least 5 °C below the limit",
    Clears.QUIET: "15 minutes with no new sign",
}


def rules() -> str:
    causes = [
        (code, cause.state, evidence, _cleared_by(cause), cause.remedy and f"`{cause.remedy}`")
        for code, evidence, cause in _rows()
    ]
    models = [
        (name, str(model.slowdown_celsius or ""), str(model.power_limit_watts or ""))
        for name, model in MODELS.items()
    ]
    return "\n\n".join(
        [
            table(("Code", "State", "Evidence", "Cleared by", "Remedy"), causes),
            f"XIDs {_spans(xids.APPLICATION)} are the application's own fault, and leave health "
            "unchanged. They are recorded against the GPU's holder, if it has only one.",
            "For a source that gives no limits, these are used:",
            table(("Model", "Slowdown temperature, °C", "Power limit, W"), models),
        ]
    )


def runbook() -> str:
    rows = [
        (code, cause.state, evidence if "_N" in code else _said(cause), advice([cause.code]))
        for code, evidence, cause in _rows()
    ]
    return table(("Code", "State", "What happened", "What to do"), rows)


def _rows() -> list[tuple[str, str, Cause]]:
    """Return a code, evidence and cause for each row. XIDs that are treated alike share one."""
    rows = [
        (f"`{cause.code}`", cause.evidence, cause) for cause in CAUSES.values() if cause.evidence
    ]
    for _, group in groupby(XID, key=lambda xid: (CAUSES[XID[xid]].state, advice([XID[xid]]))):
        codes = list(group)
        rows.append(("`xid_N`", f"It reports XID {_spans(codes)}.", CAUSES[XID[codes[0]]]))
    old = "One of these XIDs was already in DCGM or the kernel log when the GPU was first seen."
    rows.append(("`xid_N_unknown_age`", old, CAUSES[XID_OF_UNKNOWN_AGE[79]]))
    return sorted(rows, key=lambda row: -HEALTH_RANK[row[2].state])


def _said(cause: Cause) -> str:
    return cause.evidence if "{" in cause.sentence else f"{_capitalized(cause.sentence)}."


def _cleared_by(cause: Cause) -> str:
    return _capitalized(", or ".join(_CLEARED_BY[flag] for flag in cause.clears))


def _capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def _spans(codes: Iterable[int]) -> str:
    spans = []
    for _, pairs in groupby(enumerate(sorted(codes)), key=lambda pair: pair[1] - pair[0]):
        run = [str(code) for _, code in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(spans)
