"""Finding ids and the order of severities, for the engine and the server alike."""

import hashlib
import json
from typing import Final, get_args

from gpuwarden_schemas.findings import FindingKind, Severity
from gpuwarden_schemas.state import Health

SEVERITY_RANK: Final[dict[Severity, int]] = {name: n for n, name in enumerate(get_args(Severity))}
HEALTH_RANK: Final[dict[Health, int]] = {name: n for n, name in enumerate(get_args(Health))}


def finding_id(kind: FindingKind, onset_ms: int, *subject: str | int | None) -> str:
    """Return the same id whenever the same thing is found again in a replay."""
    return stable_id(kind, onset_ms, *subject)


def stable_id(prefix: str, *parts: str | int | None) -> str:
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=10)
    return f"{prefix}-{digest.hexdigest()}"
