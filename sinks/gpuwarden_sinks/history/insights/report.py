"""All signals together."""

from collections import Counter, defaultdict
from typing import get_args

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_sinks.history.insights.hardware import hardware_signals
from gpuwarden_sinks.history.insights.holdings import find_hindered, sum_holdings
from gpuwarden_sinks.history.insights.jobs import job_signals
from gpuwarden_sinks.history.insights.sizing import sizing_signals
from gpuwarden_sinks.history.insights.work import work_signals
from gpuwarden_sinks.history.models import Insight, Insights, Signal
from gpuwarden_sinks.history.scope import Scope


def insights(scope: Scope, limit: int) -> Insights:
    by_signal: defaultdict[Signal, list[Insight]] = defaultdict(list)
    omitted: Counter[Signal] = Counter()
    sum_holdings(scope, "holdings")
    find_hindered(scope)
    for signals in (hardware_signals, job_signals, work_signals, sizing_signals):
        for found in signals(scope, limit):
            if found.insights:
                signal = found.insights[0].signal
                by_signal[signal] += found.insights
                omitted[signal] += found.count - len(found.insights)
    ordered = [insight for signal in get_args(Signal) for insight in by_signal[signal]]
    ordered.sort(key=lambda insight: -SEVERITY_RANK[insight.severity])
    return Insights(scope.period(), ordered, dict(+omitted))
