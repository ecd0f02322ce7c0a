import json
import sys

from rich.text import Text

from gpuwarden_cli.output.terminal import print_hanging, print_json, print_table, styled

NAME = "notebooks/boosted-trees"


def test_a_narrow_table_wraps_between_words_and_keeps_names_whole(capsys, monkeypatch):
    def shown(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        rows = [(f"Job {NAME}", "H100 80GB HBM3", "It has been idle for hours.", "$16.00")]
        print_table("Waste", ("Workload", "Model", "Why", ">Cost"), rows)
        lines = Text.from_ansi(capsys.readouterr().out).plain.splitlines()
        assert max(map(len, lines)) == columns
        return " ".join(lines)

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert all(word in shown(46) for word in (NAME, "HBM3", "hours.", "$16.00"))
    assert "$16.00" in shown(36)


def test_json_is_indented_and_ascii(capsys):
    value = {"name": 'é "訓練" 🔥\x1b', "none": [], "rows": [{"usd": 0.526, "n": 2**63}], 7: None}
    print_json(value)
    assert capsys.readouterr().out == json.dumps(value, indent=2) + "\n"


def test_in_a_pipe_a_sentence_stays_one_line(capsys):
    print_hanging(styled("notice "), "word " * 99 + "end")
    assert capsys.readouterr().out == "notice " + "word " * 99 + "end\n"
