"""`gpuwarden fragmentation`."""

import re
from collections import Counter
from typing import Annotated

from typer import Option

from gpuwarden_cli.client.server import Client
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.terminal import Cell, print_json, print_table, say, styled
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted, dollars, duration, workload_label
from gpuwarden_sinks.fragmentation.arithmetic import gaps
from gpuwarden_sinks.fragmentation.models import (
    Fragmentation,
    ModelMeasure,
    NodeMap,
    SizeMeasure,
    Waiting,
)

_ROWS_SHOWN = 20
_SYMBOLS = {"free": ".", "taken": "#", "idle": "i", "sick": "!", "closed": "x"}

Free = Annotated[
    str | None,
    Option(metavar="N,N,...", help="Free GPUs on each node, in place of asking the server."),
]
Size = Annotated[
    str | None,
    Option(metavar="N", help="GPUs that a request needs on one node. Default: the sizes seen."),
]


def command(
    free: Free = None,
    size: Size = None,
    json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show the free GPUs that nobody can use, and how to get them back."""
    wanted = None if size is None else _size(size)
    if free is not None:
        _what_if(_blocks(free), wanted, json)
        return
    answer = Client(load_settings(config), server).get("/api/v1/fragmentation", Fragmentation)
    if wanted:
        for model in answer.models:
            model.sizes = _only_size(model, wanted)
    if json:
        print_json(answer)
    else:
        _show(answer)


def _whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*[0-9]{1,9}\s*", text) else None


def _size(text: str) -> int:
    if not (size := _whole_number(text)):
        raise UserError(f"--size {text[:40]!r} is not a whole number above 0. Write it like 8.")
    return size


def _blocks(text: str) -> Counter[int]:
    blocks: Counter[int] = Counter()
    for part in text.split(","):
        if (free := _whole_number(part)) is None:
            what = repr(part[:40]) if part.strip() else "an empty value"
            raise UserError(
                f"--free has {what}. Give each node's free GPUs as a whole number, 0 or more, "
                "like 3,2,5,2."
            )
        blocks[free] += 1
    return blocks


def _what_if(blocks: Counter[int], size: int | None, json: bool) -> None:
    if size is None:
        raise UserError("--free needs --size, the GPUs that a request needs. Add it like --size 8.")
    found = gaps(blocks, size)
    fitting = found.requests_fitting
    if json:
        print_json(found._asdict() | {"fits": fitting > 0})
        return
    say(f"{counted(found.free_total, 'GPU')} free, and at most {found.largest_block} on one node.")
    say(
        f"{counted(fitting, 'request') if fitting else 'No request'} for "
        f"{counted(size, 'GPU')} can start. Stranded: {found.stranded_share:.0%} of what is free."
    )


def _only_size(model: ModelMeasure, size: int) -> list[SizeMeasure]:
    found = gaps(model.nodes_by_free, size)
    unseen = SizeMeasure(
        size=size,
        nvlink=False,
        stranded_ratio=found.stranded_share,
        requests_fitting=found.requests_fitting,
        waiting=0,
    )
    return [seen for seen in model.sizes if seen.size == size] or [unseen]


def _show(answer: Fragmentation) -> None:
    if not answer.models:
        say("No node reports GPUs yet. Check the agents with `gpuwarden status`.")
        return
    several = len({model.cluster for model in answer.models}) > 1

    def named(cluster: str, name: str) -> str:
        return f"{cluster}: {name}" if several else name

    print_table(
        "Free GPUs",
        ("Model", ">Free", ">Largest block", "Stranded, by size", ">Scattered", ">Waited"),
        (
            [named(model.cluster, _short(model.model)), *_model_cells(model)]
            for model in answer.models
        ),
    )
    gapped = [node for node in answer.nodes if 0 < node.free < len(node.slots)]
    if gapped:
        print_table(
            "Largest gaps (. free, # taken, i idle, ! failing, x closed)",
            ("Node", "Model", "GPUs", ">Free"),
            ([named(n.cluster, n.node), *_node_cells(n)] for n in gapped[:_ROWS_SHOWN]),
        )
    _show_waiting(answer)
    for hold in answer.holds:
        say(f"The extender lets {hold.node} drain for {workload_label(hold.workload)}.")
    if answer.without_demand:
        say()
        say(
            f"What waits in {', '.join(answer.without_demand)} is unknown. "
            "Check that `gpuwarden cluster-agent` runs there.",
            "dim",
        )


def _short(model: str) -> str:
    return model.removeprefix("NVIDIA ")


def _model_cells(model: ModelMeasure) -> list[Cell]:
    sizes = ", ".join(
        f"{size.size}{' NVLink' if size.nvlink else ''}:{size.stranded_ratio:.0%}"
        for size in model.sizes
    )
    scattered = None if model.scattered is None else f"{model.scattered:,}"
    if model.scattered:
        cost = model.scattered_cost_usd_per_hour
        more = "+" if model.scattered_unpriced else ""
        scattered = f"{scattered} ({dollars(cost)}{'' if cost is None else f'{more}/h'})"
    wait = duration(model.longest_wait_ms) if model.longest_wait_ms else None
    free = f"{model.free:,} of {model.devices:,}"
    return [free, str(model.largest_block), sizes or None, scattered, wait]


def _node_cells(node: NodeMap) -> list[Cell]:
    marks = "".join(_SYMBOLS[slot.state] for slot in node.slots)
    return [_short(node.model), marks, styled(str(node.free), "yellow" if node.scattered else "")]


def _show_waiting(answer: Fragmentation) -> None:
    shown = sorted(answer.waiting, key=lambda waiting: waiting.plan is None)[:_ROWS_SHOWN]
    if shown:
        print_table(
            "Waiting",
            ("Workload", "Needs", ">Waited", "State", "Plan"),
            (_waiting_cells(waiting, answer.at_ms) for waiting in shown),
        )
    if more := len(answer.waiting) - len(shown) + answer.waiting_omitted:
        say(f"And {counted(more, 'more request')}.", "dim")


def _waiting_cells(waiting: Waiting, at_ms: int) -> list[Cell]:
    needs = f"{waiting.count} {waiting.resource}{' with NVLink' if waiting.needs_nvlink else ''}"
    unplanned = "It waits for something other than GPUs." if waiting.state == "fits" else None
    if waiting.waits_for == "admission":
        needs = f"{counted(waiting.pods, 'pod')} of {needs}, in Kueue's queue"
    return [
        workload_label(waiting.workload),
        needs if waiting.nodes == 1 else f"{needs} on each of {waiting.nodes} nodes",
        duration(max(at_ms - waiting.since_ms, 0)),
        styled(waiting.state, "yellow" if waiting.state == "stranded" else ""),
        waiting.plan.summary if waiting.plan else unplanned,
    ]
