"""The checkpoint and the token when they are damaged, and recordings that are huge or blank."""

import gzip

import pytest

from gpuwarden_agent.recordings import prometheus_json
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.files import read_files
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.daemons.tokens import client_token, server_token
from gpuwarden_common.errors import UserError
from gpuwarden_stream import snapshots
from gpuwarden_stream.engine.engine import Memory
from gpuwarden_stream.local import CheckpointFile


def test_a_checkpoint_with_any_byte_changed_is_set_aside_and_a_newer_one_is_not(tmp_path):
    good, file = snapshots.dump(Memory()), CheckpointFile(tmp_path)
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 0x40]) + good[at + 1 :]):
            file.path.write_bytes(bad)
            assert file.load() is None
    assert len(list(tmp_path.glob("*.damaged-*"))) == 2 * len(good)
    file.path.write_bytes(b"gpuwarden\x09 of a later release")
    with pytest.raises(UserError, match="Run the newer release"):
        file.load()
    assert file.path.exists()


@pytest.mark.parametrize("bad", [b"ab", b"\n", b"a" * 20 + b"\xff\n", b"a" * 20 + b"\x01a\n"])
def test_a_damaged_token_is_replaced(tmp_path, bad):
    settings = Settings(state_dir=str(tmp_path))
    (tmp_path / "token").write_bytes(bad)
    token = server_token(settings).reveal()
    assert (len(token), client_token(settings), server_token(settings).reveal()) == (
        43,
        token,
        token,
    )
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [bad]


@pytest.mark.parametrize(
    ("start", "filling", "limit"),
    [
        ("", "\n", "first 128 KiB are blank"),
        ('DCGM_FI_DEV_GPU_UTIL{gpu="0",UUID="GPU-0"} 1\n', " \n", "1,000,000 lines"),
        ("timestamp, uuid, utilization.gpu [%]\n", "\n", "1,000,000 lines"),
        ('{"resultType":"matrix","result":[{"metric":{},"values":[', '[1,"1"],', "over 1 MiB long"),
    ],
)
def test_a_recording_past_a_limit_is_refused_by_name(tmp_path, monkeypatch, start, filling, limit):
    monkeypatch.setattr(prometheus_json, "_SERIES_LENGTH_MAX", 1 << 20)
    (path := tmp_path / "log.gz").write_bytes(gzip.compress((start + filling * 2**21).encode(), 1))
    with pytest.raises(UserError, match=limit):
        list(read_files([str(path)], ReadContext(cluster="default")))
