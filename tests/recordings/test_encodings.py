"""A file gives the same text in every encoding that people save it in."""

import gzip
import os
import sys
import threading

import pytest

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.text import open_text
from gpuwarden_common.decoding import decode_text
from tests.support.replay import column, replay, stamp, write

UNICODE = {
    "UTF-8": lambda text: text.encode(),
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 LE": lambda text: f"\ufeff{text}".encode("utf-16-le"),
    "UTF-16 BE": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}
SAVED = UNICODE | {"Windows-1252": lambda text: text.encode("cp1252")}
ROW = "2026/03/14 08:00:00.010, 0, 80 %, 1144 MiB, 27.00 W\n"


def read(path):
    with open_text(str(path), ReadContext()) as text:
        return "".join(text.chunks())


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize(
    "text",
    ["", "é", "€ 5\n", "ÄÖÜ\n", "münchen\n", "1.1;%.2;(3)\n" * 300 + "°C", "# coding: ascii é"],
)
def test_short_text_and_text_that_is_not_prose(how, text):
    assert decode_text(SAVED[how](text)) == text


@pytest.mark.parametrize("how", SAVED)
def test_a_no_break_space_between_thousands(tmp_path, how):
    rows = "".join(f"{stamp(60 * minute)}, 0, 5 %, 40\xa0960 MiB\n" for minute in range(3))
    data = SAVED[how]("timestamp, index, utilization.gpu [%], memory.used [MiB]\n" + rows)
    assert column(replay(write(tmp_path, data)), "memory_used_mib") == [40_960]


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_whose_first_accent_comes_late(tmp_path, monkeypatch, how, pack):
    text = ROW * 20_000 + "équipe €\n" + ROW * 6000 + "München\n"
    data = pack(SAVED[how](text.replace("\n", "\r\n")))
    assert read(write(tmp_path, data)) == text

    def feed():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(data)

    reading, writing = os.pipe()
    threading.Thread(target=feed).start()
    with os.fdopen(reading) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert read("-") == text


@pytest.mark.parametrize("how", UNICODE)
@pytest.mark.parametrize("shift", range(4))
def test_a_character_across_two_blocks(tmp_path, how, shift):
    text = "x" * shift + "東京🙂, 1\n" * 25_000
    assert read(write(tmp_path, UNICODE[how](text))) == text


@pytest.mark.parametrize("how", UNICODE)
def test_a_file_that_is_cut_off_inside_a_character(tmp_path, how):
    data = UNICODE[how]("München\n" + ROW + "é")[:-1]
    assert read(write(tmp_path, data)).startswith("München\n" + ROW)


@pytest.mark.parametrize("how", SAVED)
def test_zeros_left_by_a_crash_are_dropped(tmp_path, how):
    assert read(write(tmp_path, SAVED[how](ROW + "\0" * 4096 + "é\n"))) == ROW + "é\n"
