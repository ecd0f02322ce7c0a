"""Hardware signals. Any occurrence counts, and a node's GPUs with the same fault are grouped."""

from collections.abc import Iterator
from typing import Final

from gpuwarden_common.text import counted
from gpuwarden_schemas import Severity
from gpuwarden_sinks.history.diag import xid_codes
from gpuwarden_sinks.history.insights.common import TopInsights, listed, top_insights
from gpuwarden_sinks.history.models import Insight
from gpuwarden_sinks.history.scope import Row, Scope

_XID_SET: Final = "list_sort(list_distinct(string_split(xids, ' ')))"


def hardware_signals(scope: Scope, limit: int) -> Iterator[TopInsights]:
    # A lifetime count that does not rise is an old error, which health does not count either.
    scope.rows(f"""
        CREATE OR REPLACE TEMP TABLE suspects AS
        SELECT cluster, node, uuid, max(gpu_index) AS index, max(health) = 'CRIT' AS crit,
            coalesce(bool_or(row_remap_failed), false) AS remap_failed,
            greatest(0, max(ecc_uncorrected_volatile),
                max(ecc_uncorrected_lifetime) - min(ecc_uncorrected_lifetime)) AS ecc_errors,
            string_agg(nullif(xids, ''), ' ') AS xids,
            bool_or(temperature_peak_celsius >= temperature_limit_celsius OR health = 'HOT') AS hot,
            max(temperature_peak_celsius) AS peak, min(temperature_limit_celsius) AS limit_celsius,
            sum(new_pcie_replays) AS replays, max(pcie_replays_per_second) AS rate
        FROM gpus WHERE {scope.where} AND node IN (
            SELECT DISTINCT node FROM gpus WHERE {scope.where} AND (
                health != 'OK' OR row_remap_failed
                OR ecc_uncorrected_volatile > 0 OR ecc_uncorrected_lifetime > 0
                OR temperature_peak_celsius >= temperature_limit_celsius OR new_pcie_replays > 0)
        ) GROUP BY cluster, node, uuid""")
    failing = _by_node(
        "crit OR remap_failed OR ecc_errors > 0",
        "remap_failed, sum(ecc_errors) AS ecc_errors, string_agg(xids, ' ') AS xids",
        alike=f"remap_failed, ecc_errors > 0, if(remap_failed OR ecc_errors > 0, [], {_XID_SET})",
    )
    yield top_insights(scope, failing, "len(gpus) DESC, cluster, node, gpus", limit, _failing)
    hot = _by_node(
        "hot", "max(peak) AS peak, limit_celsius", alike="limit_celsius, peak >= limit_celsius"
    )
    yield top_insights(scope, hot, "peak DESC, cluster, node, gpus", limit, _hot)
    replaying = _by_node("replays > 0", "sum(replays) AS replays, max(rate) AS rate")
    yield top_insights(scope, replaying, "replays DESC, cluster, node", limit, _replaying)


def _by_node(condition: str, sums: str, alike: str = "") -> str:
    """GPUs share a sentence only where `alike` makes it true of each."""
    return f"""
        SELECT cluster, node, list(coalesce(index::TEXT, uuid) ORDER BY index, uuid) AS gpus, {sums}
        FROM suspects WHERE {condition} GROUP BY cluster, node, {alike}"""


def _insight(row: Row, severity: Severity, what: str, advice: str, **numbers: float) -> Insight:
    gpus = row["gpus"]
    which = f"GPU{'s' * (len(gpus) > 1)} {listed(gpus)}" if len(gpus) <= 8 else f"{len(gpus)} GPUs"
    summary = f"{which} on {row['node']} {what}."
    figures: dict[str, float | None] = {"gpus": len(gpus), **numbers}
    return Insight("hardware", severity, summary, advice, figures, row["cluster"], row["node"])


def _in_all(row: Row) -> str:
    return " in all" if len(row["gpus"]) > 1 else ""


def _failing(row: Row) -> Insight:
    faults = ["a row remap failure"] if row["remap_failed"] else []
    if row["ecc_errors"]:
        faults.append(counted(row["ecc_errors"], "uncorrectable ECC error") + _in_all(row))
    gpus = "the GPU" if len(row["gpus"]) == 1 else "the GPUs"
    advice = f"Take the node out of service, and have {gpus} replaced."
    if not faults:
        codes = ", ".join(map(str, xid_codes(row["xids"])))
        faults = [f"a critical fault (XID {codes})" if codes else "a critical fault"]
        advice = f"Drain the node and reset it. Have {gpus} replaced if the fault returns."
    what = f"had {listed(faults)}"
    return _insight(row, "critical", what, advice, ecc_uncorrected=row["ecc_errors"])


def _hot(row: Row) -> Insight:
    peak, limit = row["peak"], row["limit_celsius"]
    if peak is None or limit is None:
        what = "ran hot"
    elif peak >= limit:
        most = "up to " if len(row["gpus"]) > 1 else ""
        what = f"reached {most}{peak:.0f} °C, against a limit of {limit:.0f} °C"
    else:
        what = f"throttled or stayed hot, at up to {peak:.0f} °C"
    advice = "Check the cooling: fans, airflow and inlet temperature."
    return _insight(
        row, "warning", what, advice, temperature_peak_celsius=peak, temperature_limit_celsius=limit
    )


def _replaying(row: Row) -> Insight:
    rate = row["rate"]
    pace = "" if rate is None else f", at up to {float(f'{rate:.2g}'):,.10g} a second"
    return _insight(
        row,
        "notice",
        f"had {counted(row['replays'], 'PCIe replay')}{_in_all(row)}{pace}",
        "Check the slot, the riser and the cable.",
        pcie_replays=row["replays"],
        pcie_replays_peak_per_second=rate,
    )
