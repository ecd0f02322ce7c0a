"""Incidents built by hand, for tests of who is told."""

from gpuwarden_schemas import AffectedWorkload, Fault, Incident, Victim


def incident(*faults, stopped=(), **fields):
    """`faults` are findings on one node, and `stopped` has a finding for each victim's GPU."""
    first = faults[0]
    jobs = {one.workload: one.team for one in (*faults, *stopped) if one.workload}
    gpus = len({one.uuid for one in (*faults, *stopped)})
    defaults = {
        "id": f"incident-{first.cluster}-{first.node}",
        "cause": "xid_79" if first.uuid else "node_died",
        "severity": "critical",
        "summary": f"{first.node} failed, and {len(stopped)} GPUs stopped.",
        "gpus": gpus,
        "cost_usd_per_hour": 3.0 * gpus,
        "faults": tuple(
            Fault(codes=("xid_79",), since_ms=one.since_ms, finding=one.id, uuid=one.uuid or "")
            for one in faults
        ),
        "workloads": tuple(
            AffectedWorkload(
                workload=job,
                team=team,
                gpus=64,
                stopped_gpus=sum(one.workload == job for one in stopped),
            )
            for job, team in jobs.items()
        ),
        "victims": tuple(
            Victim(
                node=one.node,
                devices=(one.uuid,),
                holder=one.holder,
                workload=one.workload,
                gpu_share=1,
                from_ms=first.since_ms,
            )
            for one in stopped
        ),
    }
    times = dict.fromkeys(("since_ms", "opened_at_ms", "updated_at_ms"), first.since_ms)
    return Incident(cluster=first.cluster, node=first.node, **defaults | times | fields)
