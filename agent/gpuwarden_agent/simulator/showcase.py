"""The first nodes of every simulated fleet. Between them they show all that gpuwarden can find."""

from gpuwarden_agent.simulator import faults
from gpuwarden_agent.simulator import profiles as p
from gpuwarden_agent.simulator.faults import SimulatedFault
from gpuwarden_agent.simulator.hardware import A100, H100, L4, L40S, PRODUCT_LABEL, T4
from gpuwarden_agent.simulator.jobs import SimulatedJob
from gpuwarden_agent.simulator.nodes import SimulatedNode, SimulatedPod
from gpuwarden_schemas import PendingRequest, Requirement
from gpuwarden_schemas.facts import JobResult

_TEAMS = {
    "research": "foundation-models",
    "notebooks": "data-science",
    "serving": "inference",
    "vision": "perception",
    "science": "simulation",
    "staging": "platform",
}
NAMESPACES = tuple(_TEAMS)
UNUSED_NODE = "l4-03"


def job(
    path: str, profile: p.Profile, changes: dict[float, p.Profile] | None = None
) -> SimulatedJob:
    """Return the job with the key `namespace/kind/name`."""
    namespace, kind, name = path.split("/")
    return SimulatedJob(kind, namespace, name, _TEAMS[namespace], profile, changes or {})


def nodes() -> list[SimulatedNode]:
    return [*_training_nodes(), *_batch_nodes(), *_serving_nodes(), *_incident_nodes()]


def waiting_request(now_ms: int) -> PendingRequest:
    """Return a request for a whole node, which the H100s are too scattered to meet."""
    waiting = job("research/PyTorchJob/long-context", p.TENSOR_HEAVY)
    model = Requirement(key=PRODUCT_LABEL, operator="In", values=(H100.product,))
    return PendingRequest(
        holder=waiting.holder(0, 0),
        workload=waiting.workload(),
        since_ms=now_ms - 47 * 60_000,
        resource="nvidia.com/gpu",
        count=8,
        node_terms=((model,),),
    )


def _training_nodes() -> list[SimulatedNode]:
    finetune = job("research/PyTorchJob/finetune-8b", p.TENSOR_HEAVY)
    notebook = job("notebooks/Notebook/churn-study", p.MIXED, {-410: p.PARKED})
    chat = job("serving/Deployment/chat-70b", p.MEMORY_BOUND)
    pretrain = job("research/PyTorchJob/pretrain-30b", p.TENSOR_HEAVY)
    pretrain.changes = {-250: p.IO, -235: p.TENSOR_HEAVY}
    forgotten = job("staging/Deployment/chat-canary", p.TENSOR, {-150: p.PARKED})
    hung = job("vision/PyTorchJob/video-diffusion", p.TENSOR_HEAVY, {-75: p.HUNG})
    first = [
        SimulatedPod(finetune, range(4)),
        SimulatedPod(notebook, [4]),
        SimulatedPod(chat, [5, 6]),
    ]
    hot = SimulatedFault(5, -32, faults.overheat)
    return [
        SimulatedNode("h100-01", H100, 8, first),
        SimulatedNode("h100-02", H100, 8, [SimulatedPod(pretrain, range(8))]),
        SimulatedNode("h100-03", H100, 8, [SimulatedPod(pretrain, range(8), 1)], [hot]),
        SimulatedNode(
            "h100-04",
            H100,
            8,
            [
                SimulatedPod(forgotten, [0, 1]),
                SimulatedPod(forgotten, [2, 3], 1),
                *_finished_pods(),
            ],
        ),
        SimulatedNode(
            "h100-05", H100, 8, [SimulatedPod(hung, range(4)), SimulatedPod(chat, [4], 1)]
        ),
    ]


def _finished_pods() -> list[SimulatedPod]:
    """Four jobs that used GPUs 4 to 7 of one node in turn, hours ago."""

    def ran(each: SimulatedJob, minutes: tuple[float, float], result: JobResult) -> SimulatedPod:
        each.once, each.results = minutes, (result,)
        return SimulatedPod(each, range(4, 8))

    too_big = job("research/Job/big-batch", p.TENSOR, {-305: p.MEMORY_FULL})
    return [
        ran(job("research/Job/distill-3b", p.TENSOR_HEAVY), (-470, -380), "succeeded"),
        ran(job("vision/Job/train-detector", p.TENSOR), (-370, -340), "failed"),
        ran(too_big, (-330, -300), "failed"),
        ran(job("science/Job/unpack-data", p.UNTOUCHED), (-290, -245), "succeeded"),
    ]


def _incident_nodes() -> list[SimulatedNode]:
    """One GPU hangs a job on two nodes, and it is the third fault of that GPU."""
    hung = job("research/PyTorchJob/reward-model", p.TENSOR_HEAVY, {-18: p.HUNG})
    record = [
        SimulatedFault(1, -390, faults.fail_memory_until_reset),
        SimulatedFault(1, -210, faults.fail_memory_until_reset),
        SimulatedFault(1, -18, faults.fail_nvlink),
    ]
    return [
        SimulatedNode("a100-04", A100, 4, [SimulatedPod(hung, range(4))]),
        SimulatedNode("a100-05", A100, 4, [SimulatedPod(hung, range(4), 1)], record),
    ]


def _batch_nodes() -> list[SimulatedNode]:
    first = [
        SimulatedPod(job("science/Job/ocean-model", p.FP64), range(4)),
        SimulatedPod(job("science/Job/molecular-dynamics", p.COMPUTE_HEAVY), [4, 5]),
        SimulatedPod(job("vision/Job/render-scenes", p.COMPUTE_ACTIVE), [6, 7]),
    ]
    second = [
        SimulatedPod(job("vision/Job/decode-archive", p.IO), [0, 1]),
        SimulatedPod(job("research/Job/embed-corpus", p.MEMORY_ACTIVE), [2, 3]),
        SimulatedPod(job("research/Job/rl-rollouts", p.BUSY_LOW_SM), [4]),
        SimulatedPod(job("vision/Job/segmenter", p.TENSOR, {-55: p.STUCK_COUNTER}), [5]),
    ]
    broken = [
        SimulatedFault(6, -130, faults.fail_remap),
        SimulatedFault(7, -21, faults.time_out_firmware),
    ]
    third = [
        SimulatedPod(job("notebooks/Job/boosted-trees", p.COMPUTE_ACTIVE), range(4), working=1)
    ]
    for device, minutes in enumerate((22, 31, 38, 47), start=4):
        sweep = job(f"research/CronJob/sweep-{device - 3}", p.TENSOR)
        sweep.run_minutes = minutes
        sweep.results = ("succeeded", "failed", "succeeded", "succeeded", "failed")
        if minutes > 40:
            sweep.results = ("succeeded", "out_of_memory", "succeeded")
        third.append(SimulatedPod(sweep, [device]))
    return [
        SimulatedNode("a100-01", A100, 8, first, [SimulatedFault(2, -95, faults.replay_pcie)]),
        SimulatedNode("a100-02", A100, 8, second, broken),
        SimulatedNode("a100-03", A100, 8, third),
    ]


def _serving_nodes() -> list[SimulatedNode]:
    speech = job("serving/Deployment/speech-to-text", p.TENSOR)
    rerank = job("serving/Deployment/reranker", p.MIXED)
    sliced = [
        SimulatedPod(speech, [0]),
        SimulatedPod(rerank, [1]),
        SimulatedPod(job("notebooks/Notebook/onboarding", p.MIXED, {-200: p.PARKED}), [2]),
        SimulatedPod(speech, [4], 1),
        SimulatedPod(rerank, [5], 1),
        SimulatedPod(job("notebooks/Notebook/plots", p.LOW_UTILIZATION), [6]),
    ]
    images = job("serving/Deployment/image-search", p.TENSOR)
    whole = [
        *(SimulatedPod(images, [n], n) for n in range(4)),
        SimulatedPod(job("serving/Deployment/spam-filter", p.LOW_UTILIZATION), [4]),
        SimulatedPod(job("serving/Deployment/queue-worker", p.MIXED, {-100: p.POLLING}), [5]),
    ]
    shared = [
        SimulatedPod(job(f"notebooks/Notebook/course-{n}", p.MIXED), [n // 3]) for n in range(6)
    ]
    preview = job("staging/Deployment/preview-api", p.MIXED, {-300: p.PARKED})
    load_test = job("staging/StatefulSet/load-test", p.TENSOR, {-34: p.PARKED})
    preview.reapable = load_test.reapable = True
    backlog = job("vision/Job/label-backlog", p.TENSOR)
    backlog.waits_for = preview
    whole += [
        SimulatedPod(preview, [6]),
        SimulatedPod(preview, [7], 1),
        SimulatedPod(backlog, [6, 7]),
    ]
    captions = job("serving/Deployment/captions", p.MIXED)
    blocker = "pod staging/debug-shell has no controller"
    return [
        SimulatedNode(
            "a100-mig-01", A100, 2, sliced, mig=("3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb")
        ),
        SimulatedNode("l40s-01", L40S, 8, whole),
        SimulatedNode("t4-01", T4, 2, shared, time_slices=4),
        SimulatedNode(
            "l4-01",
            L4,
            4,
            [SimulatedPod(load_test, [0]), *(SimulatedPod(captions, [n], n) for n in (1, 2, 3))],
        ),
        SimulatedNode(
            "l4-02",
            L4,
            2,
            [SimulatedPod(captions, [n], 4 + n) for n in (0, 1)],
            silent_from_minute=-14,
        ),
        SimulatedNode(UNUSED_NODE, L4, 2, drain_blockers=(blocker,)),
    ]
