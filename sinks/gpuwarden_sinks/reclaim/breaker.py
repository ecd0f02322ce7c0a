"""The limit that the breaker puts on reclaiming."""

from gpuwarden_sinks.actions.breaker import share_limit
from gpuwarden_sinks.reclaim.models import Veto
from gpuwarden_sinks.reclaim.settings import ReclaimSettings

TRIPPED = Veto(
    "breaker", "The breaker has tripped. To reset it, run `gpuwarden reclaim reset-breaker`."
)
AT_LIMIT = Veto("breaker", "The breaker's limit on warned and stopped workloads has been reached.")


def breaker_limit(workloads: int, settings: ReclaimSettings) -> int:
    return share_limit(workloads, settings.breaker_ratio, settings.breaker_workloads)
