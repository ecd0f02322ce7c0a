"""Whatever happens to workers, the results are those of an undisturbed run."""

from collections import Counter

import pytest

from tests.support.stack import PARTITIONS, metric


def owned(worker):
    return metric(worker, "gpuwarden_stream_partitions")


@pytest.mark.long
def test_an_undisturbed_run_gives_what_one_process_does(run):
    _, server = run.stack.up("stream", "serve")
    run.finish(server)


def test_kill_9_at_random_moments_changes_nothing(run, seed):
    worker, server = run.stack.up("stream", "serve")
    for _ in range(2 if seed == 1 else 6):
        with run.telling(30 if seed == 1 else 15):
            worker.kill()
            worker.start()
        worker.wait_ready()
    with run.missing_the_past():
        worker.kill()
        run.tell(70)
        worker.start().wait_ready()
    run.finish(server)


def test_a_second_worker_joins_is_paused_until_dropped_wakes_and_leaves(run):
    stack = run.stack
    first, server = stack.up("stream", "serve")

    def sharing():
        return owned(first) and owned(second) and owned(first) + owned(second) == PARTITIONS

    with run.telling(25):
        second = stack.start("stream")
    stack.wait(sharing)
    second.wait_ready()

    with run.telling(25):
        second.pause()
    stack.wait(lambda: owned(first) == PARTITIONS)
    run.tell(45)
    run.check_pages()
    with run.telling(25):
        second.resume()
    stack.wait(sharing)

    with run.telling(25):
        assert first.stop() == 0
    run.finish(server)
    assert owned(second) == PARTITIONS


def test_a_restart_after_trimming_and_compaction_changes_nothing(run):
    stack = run.stack
    (worker,) = stack.up("stream")
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    for role in ("state", "findings"):
        stack.configure(role, eager)
    for _ in range(3):
        run.tell(40)
        stack.wait_checkpointed()
    worker.kill()

    def shortened(role):
        records = stack.records(role)
        written = {record.partition: record.offset + 1 for record in records}
        return len(records) < sum(written.values())

    stack.wait(lambda: all(map(shortened, ("state", "findings", "checkpoints"))))
    assert max(Counter(record.partition for record in stack.records("checkpoints")).values()) <= 2
    run.tell(20)
    _, server = stack.up("stream", "serve")
    run.finish(server)


def test_what_retention_took_from_a_stopped_worker_is_told_and_unobserved(run):
    stack = run.stack
    worker, server = stack.up("stream", "serve")
    run.tell(70)
    stack.wait_checkpointed()
    assert worker.stop() == 0

    run.tell(30, heard=False)
    stack.configure("telemetry", {"retention.ms": "1"})
    stack.wait(lambda: not stack.records("telemetry"))
    stack.configure("telemetry", {"message.timestamp.type": "LogAppendTime"})

    worker.start().wait_ready()
    run.finish(server)
    assert "That time counts as unobserved" in worker.log
    assert metric(worker, "gpuwarden_stream_expired_messages_total") >= 30 * 20
