"""`replay --html`, read in a real browser."""

import pytest

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_common.text import cents, hours
from gpuwarden_schemas import Demand, encode
from tests.support.replay import START, refusal, replay, series, write

NAME = "<img src=x>&\u8a13\u7df4"


def idle_hour(folder, pod="hog"):
    times = range(START, START + 3600, 30)
    return write(folder, "".join(series("DEV_GPU_UTIL", 0, pod=pod, at=at) for at in times))


def simulated_fleet(folder, gpus=100, minutes=75):
    end_ms = START * 1000
    simulator = Simulator(end_ms, gpus=gpus, seed=0)
    steps = range(end_ms - minutes * 60_000, end_ms + 1, 60_000)
    messages = (message for at_ms in steps for message in simulator.step(at_ms, 60_000))
    lines = (encode(message) + b"\n" for message in messages if not isinstance(message, Demand))
    return write(folder, b"".join(lines))


def show(page, recording, *flags):
    """Open the page, and return the JSON report of the same run."""
    file, requests = recording.with_name("report.html"), []
    report = replay(recording, "--html", file, *flags)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())
    assert requests == [file.as_uri()]
    assert page.locator("script, img, link, a").count() == 0
    return report


def last_cells(page, section):
    return page.locator(f"#{section} td:last-child").all_inner_texts()


def test_the_page_has_the_figures_of_the_json_report(page, tmp_path):
    report = show(page, simulated_fleet(tmp_path), "--price", 2)
    totals, waste = report["totals"], report["waste"]

    def costs(rows):
        return [cents(row["waste_cost_usd"]) for row in rows if row["waste_gpu_hours"]]

    assert page.inner_text("#total") == f"{cents(totals['waste_cost_usd'])} wasted"
    causes = [each for each in totals["waste_by_cause"].values() if each["gpu_hours"]]
    assert last_cells(page, "causes") == [cents(each["cost_usd"]) for each in causes]
    assert last_cells(page, "teams") == costs(waste["by_team"])
    to_fix = [
        row
        for row in waste["by_workload"]
        if row["waste_gpu_hours"] != row["waste_by_cause"]["hardware"]["gpu_hours"]
    ]
    assert last_cells(page, "workloads") == costs(to_fix)[:10]
    assert len(last_cells(page, "incidents")) == len(report["incidents"]) > 0
    for cause, whole in totals["waste_by_cause"].items():
        parts = [period["waste_by_cause"][cause] for period in waste["over_time"]]
        for unit, amount in whole.items():
            assert sum(part[unit] for part in parts) == pytest.approx(amount, abs=1e-3)
    sums = [each for period in waste["over_time"] for each in period["waste_by_cause"].values()]
    assert page.locator(".chart rect").count() == sum(bool(each["cost_usd"]) for each in sums)

    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_without_prices_there_are_no_dollars_and_names_stay_text(page, tmp_path):
    recording = idle_hour(tmp_path)
    recording.write_text(recording.read_text().replace("hog", NAME), encoding="utf-8")
    wasted = show(page, recording)["totals"]["waste_gpu_hours"]
    assert page.inner_text("#total") == f"{hours(wasted)} GPU-hours wasted"
    assert NAME in page.inner_text("#workloads")
    assert "No price was known" in page.inner_text("#unknown")
    assert "$" not in page.inner_text("body")


def test_one_moment_does_not_claim_that_nothing_was_wasted(page, tmp_path):
    show(page, write(tmp_path, series("DEV_GPU_UTIL", 0, pod="hog")), "--price", 2)
    assert page.inner_text("#total") == "Too little data to tell"


def test_a_bad_file_is_refused_before_any_input_is_read_and_nothing_is_lost(tmp_path):
    missing, recording = tmp_path / "missing", idle_hour(tmp_path)
    assert "Cannot write" in refusal(missing, "--html", missing / "report.html")
    assert "Cannot write" in refusal(missing, "--html", tmp_path)
    assert "would overwrite" in refusal(missing, "--html", recording)
    earlier, new = write(tmp_path, "last week", "old.html"), tmp_path / "new.html"
    for file in (earlier, new):
        assert "missing" in refusal(missing, "--html", file)
    assert (earlier.read_text(), new.exists()) == ("last week", False)
