import json

from tests.support.messages import gpu, pod
from tests.support.processes import free_port, run_cli


def test_status_leads_with_the_waste(filled):
    lines = [" ".join(line.split()) for line in filled.cli("status").stdout.splitlines()]
    assert lines[0] == "Waste: $6.00 an hour, on 3 of 4 held devices (75%)."
    assert lines.pop(1) == "By cause: 3 ($6.00 an hour) idle."
    assert "They cost $10.00 an hour, not counting 2 unpriced." in lines
    assert "Deployment ml/hog vision Tesla T4 idle 2 of 2 40 min $4.00" in lines
    assert "CRIT n2:0 a row remap failed" in lines
    assert json.loads(filled.cli("status", "--json").stdout)["totals"]["idle"] == 3


def test_an_empty_fleet_and_an_absent_server_say_what_to_start(site):
    assert "Start `gpuwarden agent`" in site.cli("status").stdout
    assert "Start `gpuwarden agent`" in site.cli("explain").stdout
    unreachable = run_cli("status", "--server", f"127.0.0.1:{free_port()}")
    assert unreachable.returncode == 1
    assert "No server answers" in unreachable.stderr


def test_a_name_cannot_drive_the_terminal(site):
    name = "=[red]x[/]\x1b[2J"
    site.change(lambda: site.timeline.run(20, {name: [gpu(0.0, pod(name), xids=(79,))]}))
    for words in (["status"], ["explain", name]):
        shown = site.cli(*words).stdout
        assert "=[red]x[/]\\x1b[2J" in shown
        assert "\x1b" not in shown


def test_explain_gives_the_evidence_the_policy_and_why_it_is_not_reclaimed(filled):
    shown = " ".join(filled.cli("explain", "hog").stdout.split())
    assert "n1:0 has been idle for 40 min, like 1 more of that workload" in shown
    assert "idle Activity 0% under 5% yes" in shown
    assert "Policy default: idle under 5% over 15 min, and a warning 15 min later." in shown
    assert "Reclaiming Deployment ml/hog Not reclaimable." in shown
    assert "Its owner is not told. Set owners.email or owners.webhooks" in shown
    assert "PCIe traffic is not reported" in shown and "only a guess" not in shown
    unknown = filled.cli("explain", "nobody")
    assert (unknown.returncode, unknown.stderr.count("\n")) == (1, 1)


def test_explain_inside_a_job_narrows_to_its_gpus(filled):
    def narrowed(**env):
        answer = json.loads(filled.cli("explain", "--json", **env).stdout)
        return answer["narrowed_by"], [(d["node"], d["device"]["index"]) for d in answer["devices"]]

    in_cgroup = {"SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "0"}
    assert narrowed(**in_cgroup) == ("CUDA_VISIBLE_DEVICES", [("n1", 2)])
    assert narrowed(NVIDIA_VISIBLE_DEVICES="GPU-reset") == ("NVIDIA_VISIBLE_DEVICES", [("n2", 1)])
    assert len(narrowed()[1]) == 7
    assert "no one node or pod" in filled.cli("explain", CUDA_VISIBLE_DEVICES="0").stderr


def test_ack_clears_a_latched_fault_but_never_a_failed_remap(filled):
    result = filled.cli("ack", "n2")
    assert result.stdout.startswith("Cleared n2:1: ")
    assert "Cannot clear n2:0: the row remap failure flag is set" in result.stderr
    assert result.returncode == 1
    assert [sick["uuid"] for sick in filled.get("status")["sick"]] == ["GPU-remap"]
    again = filled.cli("ack", "GPU-reset")
    assert (again.returncode, "has no latched fault" in again.stdout) == (0, True)


def test_ack_clears_an_xid_that_only_speaks_of_a_failed_remap(site):
    site.change(lambda: site.timeline.step([gpu(0.0, xids=(64,))]).run(1, [gpu(0.0)]))
    assert site.cli("ack", "n1").stdout == "Cleared n1:0: XID 64 (row remap failed).\n"


def test_ack_accepts_a_narrow_link(site):
    wide, narrow = ([gpu(0.9, pcie_link_width=width)] for width in (16, 8))
    site.change(lambda: site.timeline.step(wide).run(4, narrow))
    assert site.cli("ack", "n1").stdout.startswith("Cleared n1:0: its PCIe link is narrower")
    assert site.get("status")["sick"] == []


def test_commands_find_the_server_that_holds_their_state_dir_on_any_port(filled):
    env = {"GPUWARDEN_STATE_DIR": str(filled.state_dir)}
    assert json.loads(run_cli("status", "--json", env=env).stdout)["totals"]["idle"] == 3
    env["GPUWARDEN_HTTP__URL"] = public_url = f"http://127.0.0.1:{free_port()}"
    assert run_cli("ack", "n2:1", env=env).stdout.startswith("Cleared n2:1")
    assert "No server answers" in run_cli("status", "--server", public_url, env=env).stderr
    filled.stop_listening()
    assert filled.url not in run_cli("status", env=env).stderr
