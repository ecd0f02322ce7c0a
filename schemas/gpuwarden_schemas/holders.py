"""Who holds a GPU."""

from typing import Literal

from gpuwarden_schemas._base import Name, Text, Value

HolderKind = Literal["pod", "job", "process", "unknown"]


class Holder(Value, kw_only=True, frozen=True):
    """A pod, a Slurm job or a process.

    For a job, `name` is the job id and `namespace` the account. A task of an array has its
    other id, such as 4711_3, in `uid`. For a process, `name` is the command and `uid` the process
    id. A pod's `uid` is empty until something has confirmed it.
    """

    kind: HolderKind
    name: Name
    namespace: Text = ""
    uid: Text = ""
    user: Text = ""
    job_name: Text = ""


class Workload(Value, kw_only=True, frozen=True):
    """A holder's top owner, or else the holder itself as a Pod, SlurmJob, Process or Unknown."""

    kind: Name
    name: Name
    namespace: Text = ""
    api_version: Text = ""
    uid: Text = ""

    @property
    def key(self) -> str:
        """`namespace/kind/name`. It stays the same when the owner is recreated."""
        return f"{self.namespace}/{self.kind}/{self.name}"
