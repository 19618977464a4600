"""Lists of commands, jobs that are kept open, and `submit`."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import product
from tests.support.needs import need
from tests.support.product import COMMAND, ensemble
from tests.support.waiting import wait_for

SUBMIT = shlex.join([*COMMAND, "submit"])
WORDS = ["", "a b", "$HOME", ">", "{{x}}", "--name"]


def submit_at_once(*commands):
    """Returns the uids."""
    started = [product.start(*COMMAND, "submit", "last", *words) for words in commands]
    return [product.finish(each).stdout.strip() for each in started]


def await_the_end():
    ensemble("status", "--watch", status=None)
    return product.inspect()


def test_a_job_that_is_kept_open_takes_work_from_shells_and_tasks_and_a_later_job_only_what_is_new():
    Path("list.txt").write_text(f'exit 3\n\n{SUBMIT} "$ENSEMBLE_SESSION" --name child -- touch child >uid\n')
    with open("progress", "w") as progress:
        client = product.start(*COMMAND, "run", "--each-line", "list.txt", "--keep-open", stderr=progress)
    try:
        wait_for(lambda: "ensemble submit list-" in Path("progress").read_text(), "the job to be idle")
        assert (Path("uid").read_text(), Path("child").exists()) == ("submitted.000000\n", True)
        uids = submit_at_once(
            ["--name", "words", "--", "printf", "<%s>", *WORDS],
            ["--name", "later", "--after", "child", "--", "test", "-e", "child"],
        )
        assert sorted(uids) == ["submitted.000001", "submitted.000002"]
        assert "it needs 9,999 CPUs" in ensemble("submit", "last", "--ranks", "9999", "true", status=2).stderr
        wait_for(lambda: "The job is idle" in ensemble("status").stdout, "the job to be idle again")
    finally:
        os.killpg(client.pid, signal.SIGINT)
        done = product.finish(client, status=None)
    assert (done.returncode, done.stdout.splitlines()[0].partition(" in ")[0]) == (
        1,
        "FAILED: 4 of 5 tasks done, 1 failed",
    )
    assert "FAILED commands/lines/line-1" in done.stdout

    uids = submit_at_once(*(["--", "sh", "-c", f"echo {number} >>once"] for number in range(3)))
    session = await_the_end()
    assert sorted(Path("once").read_text().split()) == ["0", "1", "2"]
    assert sorted(uids) == [task["uid"] for task in session["tasks"][5:]]
    assert [task["attempts"] for task in session["tasks"]] == [1] * 8
    [words] = (task for task in session["tasks"] if task["path"].endswith("/words"))
    assert product.output(words) == "".join(f"<{word}>" for word in WORDS)
    first, *others = session["provenance"]
    assert (first["text"], first["file"]) == (Path("list.txt").read_text(), str(Path("list.txt").absolute()))
    assert [each["command"][:2] for each in others] == [["ensemble", "submit"]] * 6


def test_a_job_without_a_launcher_finds_one_for_a_submitted_task():
    need("mpirun")
    command = f'{SUBMIT} "$ENSEMBLE_SESSION" --name mpi --ranks 2 -- sh -c \'echo "$OMPI_COMM_WORLD_SIZE$PMI_SIZE"\''
    product.run({"resource": {"resource": "local.localhost", "cpus": 2}, "tasks": [{"command": command}]})
    assert product.output(product.tasks()["mpi"]) == "2\n2\n"


def test_a_script_goes_on_beside_submitted_tasks_and_its_password_is_not_stored():
    text = f"""
        import subprocess, sys
        from ensemble import AppManager, Pipeline, Stage, Task

        def batch(command):
            return [Pipeline(stages=Stage(tasks=Task(command=command)))]

        word = "hunter2"
        manager = AppManager(autoterminate=False, **dict(zip(["password", "resume"], [word, *sys.argv[1:]])))
        manager.workflow = batch("echo first >>$SHARED/ran")
        manager.run()
        if not sys.argv[1:]:
            subprocess.run([*{COMMAND!r}, "submit", manager.session, "--", "touch", "submitted"], check=True)
        manager.workflow = batch("echo second >>$SHARED/ran")
        manager.run()
        print(manager.workflow[0].state)
    """
    assert product.script(text).stdout.split() == ["submitted.000000", "DONE"]
    assert product.finish(product.start(sys.executable, "script.py", "last")).stdout == "DONE\n"
    session = product.inspect()
    assert Path(session["directory"], "sandbox/ran").read_text().split() == ["first", "second"]
    assert [task["state"] for task in session["tasks"]] == ["DONE"] * 3
    assert 'word = "***"' in session["provenance"][0]["text"]
    assert subprocess.run(["grep", "-rq", "hunter2", "sessions"], check=False).returncode == 1


def test_submits_to_an_ended_slurm_session_share_a_job_that_holds_the_largest(slurm):
    Path("list.txt").write_text(f'{SUBMIT} "$ENSEMBLE_SESSION" -- false\n')
    ensemble("run", "--each-line", "list.txt", "--resource", "generic.slurm", "--walltime", "5", status=1)
    partition = slurm.output("sinfo", "-ho", "%R").split()[0]
    slurm.output("scontrol", "update", f"PartitionName={partition}", "State=DOWN")
    try:
        submit_at_once(
            ["true"], ["--name", "wide", "--ranks", "2", "--cores-per-rank", "8", "true"], ["true"]
        )
        assert slurm.output("squeue", "-ho", "%D", "-t", "PD").split() == ["2"]
    finally:
        slurm.output("scontrol", "update", f"PartitionName={partition}", "State=UP")
    session = await_the_end()
    assert [(task["state"], task["attempts"]) for task in session["tasks"][1:]] == [
        ("FAILED", 1),
        *[("DONE", 1)] * 3,
    ]
    assert {task["job"] for task in session["tasks"][2:]} == {session["jobs"][-1]["id"]}
    assert len(session["jobs"][-1]["nodes"]) == 2
