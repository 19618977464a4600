"""What a run shows while it goes, and what it leaves behind."""

import json
import os
import pty
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import journals, manual, product
from tests.support.waiting import until, wait_for

TRUE = {"name": "tiny", "tasks": [{"name": "t", "command": "echo hello"}]}


def test_the_json_has_the_documented_fields():
    product.run(TRUE)
    session = product.inspect()
    (task,) = session["tasks"]
    assert session.keys() == {
        "session",
        "node_hours",
        "directory",
        "state",
        "cause",
        "warnings",
        "failed_pipelines",
        "advice",
        "jobs",
        "provenance",
        "replaced",
        "tasks",
    }
    assert task["path"] == "pipeline.0000/stage.0000/t"
    assert (task["state"], task["exit_code"], task["attempts"], task["cause"]) == ("DONE", 0, 1, None)
    assert task["stdout"] == f"{session['directory']}/sandbox/{task['uid']}/{task['uid']}.out"
    assert task["started"] <= task["ended"]
    assert task["ranks"][0].keys() == {"rank", "node", "cpus", "gpus"}
    assert stat.S_IMODE(os.stat(session["directory"]).st_mode) == 0o700


def test_a_sandbox_is_enough_to_start_its_task_again():
    product.run(TRUE)
    (task,) = product.inspect()["tasks"]
    assert subprocess.check_output([f"{task['sandbox']}/{task['uid']}.rank.sh"], cwd="/") == b"hello\n"


def test_sessions_are_found_by_path_name_and_last():
    product.run(TRUE)
    first = product.inspect()
    product.run(TRUE | {"name": "other"})
    for handle in (first["directory"], first["session"], "tiny"):
        assert product.inspect(handle) == first
    listed = json.loads(product.ensemble("list", "--json").stdout)
    assert [row["session"] for row in listed] == [first["session"], product.inspect("last")["session"]]


def test_a_missing_part_of_the_journal_is_warned_of_and_damage_is_named():
    product.run(TRUE)
    whole = (segment := journals.segments()[-1]).read_bytes()
    segment.write_bytes(whole[:-10])
    assert f"cannot see all of {segment.absolute()}" in product.ensemble("status", "last", status=None).stderr
    segment.write_bytes(whole)
    journals.damage_last("TaskStarted")
    assert "damaged" in product.ensemble("inspect", "last", status=2).stderr
    assert "UNREADABLE" in product.ensemble("list").stdout


def test_a_newer_format_is_refused():
    product.run(TRUE)
    config = Path(product.inspect()["directory"], "session.json")
    config.write_text(json.dumps({"format": 99}))
    assert "Upgrade" in product.ensemble("inspect", "last", status=2).stderr


@pytest.mark.parametrize(
    "stored", sorted((product.ROOT / "tests/stored").glob("format-*")), ids=lambda path: path.name
)
def test_stored_sessions_open_whole(stored):
    session = shutil.copytree(stored / "session", "session")
    expected = (stored / "inspect.json").read_text().replace("SESSION", os.path.abspath(session))
    found, expected = product.inspect(session), json.loads(expected)
    for key in expected.keys() & {"tasks", "replaced"}:
        for task, wanted in zip(found.pop(key), expected.pop(key), strict=True):
            assert task.items() >= wanted.items()
    assert found.items() >= expected.items()


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_stored_session_resumes_with_its_stored_yaml(name):
    stored = shutil.copytree(product.ROOT / "tests/stored" / name, Path("stored"))
    (file := stored / "study.yaml").write_text(file.read_text().replace("sleep 60, timeout: 0.5", "'true'"))
    before = product.tasks(stored / "session")
    product.ensemble("resume", stored / "session", "--update", file)
    after = product.tasks(stored / "session")
    assert {task["state"] for task in after.values()} == {"DONE"}
    assert [path for path in after if after[path]["ended"] != before[path]["ended"]] == list(after)[-2:]


def test_a_terminal_gets_a_live_display_and_a_log_plain_lines():
    done = product.run({"tasks": [{"name": "\x1b[31m[bold]", "command": "false"}]}, status=1)
    assert "\x1b" not in done.stdout + done.stderr

    controller, terminal = pty.openpty()
    document = product.write({"tasks": [{"command": until("go")}]})
    client = product.start(
        *product.COMMAND, "run", document, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    shown = b""
    while b"0 of 1 task done, 1 running" not in shown:
        shown += os.read(controller, 4096)
    Path("go").touch()
    assert b"\x1b[2K" in shown
    assert product.finish(client).stdout.startswith("DONE: 1 of 1 task done")
    os.close(terminal)
    os.close(controller)


def test_the_pilot_survives_an_upgrade_in_the_queue(slurm, tmp_path):
    for package in ("ensemble", "launch_methods", "resource_configs"):
        shutil.copytree(product.ROOT / package, tmp_path / "site" / package)
    resource = {"resource": "generic.slurm", "walltime": 5, "batch_options": ["--hold"]}
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    client = product.start(
        sys.executable, "-m", "ensemble", "run", product.write(TRUE | {"resource": resource}), env=environment
    )
    (job,) = wait_for(lambda: slurm.jobs("PENDING"), "the job")
    for part in ("pilot", "worker"):
        (tmp_path / "site/ensemble" / part / "main.py").write_text("raise SystemExit('a later version')")
    slurm.output("scontrol", "release", job)
    assert product.finish(client).stdout.startswith("DONE")


def test_status_follows_a_slurm_job_from_the_queue_to_its_report(slurm):
    def status():
        return json.loads(product.ensemble("status", "--json").stdout)

    wait = until("go")
    tasks = [
        {"name": name, "command": wait, "ranks": 6, "cores_per_rank": 2, "gpus_per_rank": 1} for name in "ab"
    ]
    resource = {"resource": "generic.slurm", "walltime": 5, "nodes": 2, "batch_options": ["--hold"]}
    product.run({"resource": resource, "tasks": tasks}, "--detach")
    assert "Held" in status()["queue"]["reason"]
    slurm.output("scontrol", "release", *slurm.jobs("PENDING"))
    running = wait_for(lambda: (now := status())["counts"]["RUNNING"] and now, "a task to run")
    assert (running["cores"], running["gpus"]) == ({"held": 12, "total": 16}, {"held": 6, "total": 8})
    assert running["waiting"][0]["message"] == "it needs 12 cores and 6 GPUs, and 4 cores and 2 GPUs are free"
    assert "of the walltime left" in product.ensemble("status").stdout
    Path("go").touch()
    assert "DONE: 2 of 2" in product.ensemble("status", "--watch").stdout
    assert "GPU 0 [0]" in product.ensemble("inspect", "last", "a").stdout
    assert "GPU seconds" in product.ensemble("report", "last", "-o", "-").stdout.replace("minutes", "seconds")


def test_measured_use_leads_to_advice():
    resource = {"resource": "local.localhost", "cpus": 64}
    product.run({"resource": resource, "tasks": [{"command": "sleep 2", "cores_per_rank": 8}] * 2})
    session = product.inspect()
    assert session["tasks"][0]["usage"]["peak_mb"] > 0
    assert "held 8 cores and used" in session["advice"][0]["message"]
    shown = product.ensemble("inspect", "last").stdout
    manual.assert_sample("watching.md", "Advice:", shown, ["event-01/misfit/station-0", "1. Lower"])
