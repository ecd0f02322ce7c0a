import pytest

from gpuwarden_cli.client.visible_devices import visible
from gpuwarden_schemas import DeviceState, Holder, Holding, Workload

CUDA, NVIDIA = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"
STEP, JOB = "SLURM_STEP_GPUS", "SLURM_JOB_GPUS"


def device(index, uuid, **fields):
    constant = {"verdict": "busy", "reason": "active", "verdict_since_ms": 0, "health": "OK"}
    return DeviceState(uuid=uuid, index=index, gpu_share=1, samples=1, **constant, **fields)


JOB_77 = Holding(
    holder=Holder(kind="job", name="77"), workload=Workload(kind="SlurmJob", name="77"), since_ms=0
)
NODE = {
    "0": device(0, "GPU-aa00"),
    "1": device(1, "GPU-aa11", holdings=(JOB_77,)),
    "2": device(2, "GPU-bb22"),
    "3": device(3, "GPU-cc33"),
    "4a": device(4, "GPU-dd44", instance=5, instance_uuid="MIG-1111"),
    "4b": device(4, "GPU-dd44", instance=9, instance_uuid="MIG-2222"),
}


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, "0 1 2 3 4a 4b"),
        ({CUDA: ""}, ""),
        ({CUDA: "2, 0"}, "2 0"),
        ({CUDA: "0,-1,2"}, "0"),
        ({CUDA: "1,9,2"}, "1"),
        ({CUDA: "GPU-bb"}, "2"),
        ({CUDA: "GPU-aa"}, ""),
        ({CUDA: "MIG-2222"}, "4b"),
        ({CUDA: "MIG-GPU-dd44/5/0"}, "4a"),
        ({CUDA: "0,1", JOB: "2,3"}, "2 3"),
        ({CUDA: "2,3", JOB: "2,3"}, "2 3"),
        ({CUDA: "1,2", JOB: "1,2"}, "1 2"),
        ({CUDA: "0", STEP: "3", JOB: "2,3"}, "3"),
        ({CUDA: "1", NVIDIA: "GPU-cc33,GPU-aa11"}, "3"),
        ({CUDA: "1", NVIDIA: "all"}, "1"),
        ({CUDA: "0", NVIDIA: "all", JOB: "3"}, "3"),
        ({CUDA: "0", NVIDIA: "void", JOB: "3"}, "3"),
        ({NVIDIA: "all"}, "0 1 2 3 4a 4b"),
        ({NVIDIA: "none"}, ""),
        ({NVIDIA: "void"}, ""),
        ({NVIDIA: "3,4:1", JOB: "0"}, "3 4b"),
        ({NVIDIA: "/var/run/nvidia-container-devices"}, "0 1 2 3 4a 4b"),
        ({STEP: "2", JOB: "2,3"}, "2"),
        ({JOB: "2,3"}, "2 3"),
        ({JOB: "3", "SLURM_JOB_ID": "77"}, "1"),
    ],
)
def test_the_first_variable_that_is_set_chooses_the_devices(environ, expected):
    assert visible(list(NODE.values()), environ) == [NODE[name] for name in expected.split()]


def test_a_pods_own_gpus_are_numbered_from_zero():
    assert visible([NODE["2"], NODE["3"]], {CUDA: "1"}) == [NODE["3"]]
