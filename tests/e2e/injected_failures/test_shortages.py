"""Too little memory, disk, processes or descriptors; and tasks with rough manners."""

import shlex
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import journals, product
from tests.support.injected_failures import begin, ends, here, is_alive, pid_in
from tests.support.resources import LOCAL
from tests.support.waiting import until, wait_for


def run_after(line, document, status=0):
    """In a shell that has run `line`."""
    command = shlex.join([*product.COMMAND, "run", product.write(document)])
    return product.finish(product.start("bash", "-c", f"{line}; exec {command}"), status)


@pytest.mark.parametrize("resource", ["mpirun.openmpi", "srun"], indirect=True)
def test_a_memory_kill_is_told_from_another_kill(resource, cgroup):
    glutton = f"""sh -c 'echo $$ >{cgroup("memory", "32M")}; exec {sys.executable} -c "b\\"x\\" * 10**9"'"""
    launched = {"command": f'if [ "$ENSEMBLE_RANK" = 1 ]; then {glutton}; else sleep 200; fi', "ranks": 2}
    tasks = [
        {
            "name": "alone",
            "command": glutton,
            "mem_per_process": 10,
            "retries": 1,
            "retry_memory": 2.5,
            "retry_pause": 0,
        },
        {"name": "launched", **launched, **({"ranks_per_node": 1} if "nodes" in resource else {})},
        {"name": "killed", "command": "sh -c 'kill -KILL $$'"},
    ]
    stages = [{"tasks": [task]} for task in tasks]
    done = product.run({"resource": resource, "on_failure": "continue", "stages": stages}, status=1)
    assert [kind for _, kind in ends().values()] == ["out_of_memory", "out_of_memory", "signal"]
    assert "`mem_per_process` at 25 MB" in product.tasks()["alone"]["cause"]["message"]
    task = product.tasks()["launched"]
    assert (task["exit_code"], task["cause"]["rank"], task["cause"]["node"]) == (
        137,
        1,
        task["ranks"][1]["node"],
    )
    assert "mem_per_process" in done.stdout


@pytest.mark.parametrize("victim", ["task", "worker", "journal"])
def test_a_full_disk_stops_the_run_with_that_cause_and_a_resume_finishes_it(small_disk, victim):
    """The victim is the first to find that there is no room."""
    fill = f"[ -e {here('freed')} ] || cat /dev/zero >{small_disk}/filler"
    filler = {"name": "filler", "command": fill if victim == "task" else f"{fill}; true"}
    # Their starts are more than is left of the journal's last block.
    many = [{"command": f"echo $ENSEMBLE_TASK >>{here('ran')}"}] * (60 if victim == "journal" else 1)
    stages = [{"tasks": [filler]}, {"tasks": many}]
    done = product.run({"resource": LOCAL | {"cpus": 60}, "stages": stages}, status=1)
    assert "is full (No space left on device)" in done.stdout
    session = product.inspect()
    assert (session["state"], session["cause"]["kind"]) == ("FAILED", "pilot")
    assert '"SessionEnded"' in journals.text(session["directory"])
    assert not Path("ran").exists()
    if victim == "journal":
        assert len(list(Path(session["directory"], "sandbox").iterdir())) == 1

    (small_disk / "filler").unlink()
    Path("freed").touch()
    product.ensemble("resume", "last")
    ran = Path("ran").read_text().split()
    assert len(ran) == len(set(ran)) == len(many)


def test_more_tasks_at_once_than_descriptors():
    tasks = [{"command": "sleep 1"}] * 300
    done = run_after("ulimit -n 256", {"resource": LOCAL | {"cpus": 300}, "tasks": tasks})
    assert "300 of 300 tasks done" in done.stdout


def test_tasks_wait_for_a_tight_process_limit(cgroup):
    tasks = [{"command": "sleep 0.2 | cat"}] * 40
    done = run_after(f"echo $$ >{cgroup('pids', 40)}", {"resource": LOCAL | {"cpus": 40}, "tasks": tasks})
    assert "The limit on processes lets only" in done.stderr


def test_a_start_that_is_refused_for_the_process_limit_is_tried_again(cgroup):
    limit = cgroup("pids", 1000).with_name("pids.max")
    first = {"command": f"echo 1 >{limit}"}
    document = {"resource": LOCAL, "stages": [{"tasks": [first]}, {"tasks": [{"command": "true"}]}]}
    command = shlex.join([*product.COMMAND, "run", product.write(document)])
    client = product.start("bash", "-c", f"echo $$ >{limit.with_name('cgroup.procs')}; exec {command}")
    assert any("The limit on processes" in line for line in client.stderr)
    limit.write_text("1000")
    product.finish(client)


def test_junk_gigabytes_and_stdin_in_a_directory_with_spaces_and_accents(monkeypatch):
    Path("mes données à l'été").mkdir()
    monkeypatch.chdir("mes données à l'été")
    monkeypatch.setenv("LC_ALL", "C")
    tasks = [
        {"name": "junk é", "command": "head -c 99999 /dev/urandom >&2; exit 3"},
        {"name": "huge", "command": "truncate -s 8G /dev/stderr /dev/stdout; exit 4"},
        {"name": "reads", "command": "cat; ! read -r line", "ranks": 2},
    ]
    done = product.run({"resource": LOCAL, "tasks": tasks}, status=1)
    assert [task["exit_code"] for task in product.tasks().values()] == [3, 4, 0]
    assert all(line.expandtabs().isprintable() for line in done.stdout.split("\n"))


def test_a_fault_in_the_pilot_ends_all_tasks_and_leaves_its_cause():
    tasks = [
        {"name": "hang", "command": f"echo $$ >{here('up')}; sleep 200"},
        {"name": "trigger", "command": f"{until('up')}; false"},
    ]
    client = begin(LOCAL | {"setup": [until("planted")]}, tasks)
    code = wait_for(lambda: list(Path().glob("sessions/*/job.sh")), "the job")[0].with_name("ensemble.pyz")
    with zipfile.ZipFile(code) as archive:
        sources = {name: archive.read(name) for name in archive.namelist()}
    sources["ensemble/pilot/causes.py"] += b"\ndef interpret(*_): raise KeyError('planted')\n"
    del sources["ensemble/pilot/causes.pyc"]
    with zipfile.ZipFile(code, "w") as archive:
        for name, source in sources.items():
            archive.writestr(name, source)
    Path("planted").touch()
    assert "the pilot met an error of its own (KeyError: 'planted')" in product.finish(client, 1).stdout
    assert set(ends().values()) == {("FAILED", "pilot")}
    assert not is_alive(pid_in("up"))
