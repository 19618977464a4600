"""Nothing of a task outlives it, and nothing else is touched."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from ensemble.worker import process_tags, process_tree
from tests.support import product
from tests.support.injected_failures import begin, ends, here, is_alive, pid_in
from tests.support.resources import LOCAL
from tests.support.waiting import until, wait_for

WAYS = {
    "background": "{} &",
    "session": "setsid {} &",
    "twice": "(setsid {} &);",
    "bare": "(env -i /usr/bin/setsid {} &);",
}


def escape(prefix, ways=WAYS):
    """Shell text that leaves daemons, each with its id in a file. They keep the task's output open."""
    lines = []
    for name, way in ways.items():
        file = f"{here(prefix)}.{name}.$ENSEMBLE_RANK"
        daemon = f"""/bin/sh -c 'trap "" TERM; echo $$ >$0; exec /bin/sleep 200' {file}"""
        lines.append(f"{way.format(daemon)} until [ -s {file} ]; do sleep 0.02; done")
    return "; ".join(lines)


def survivors(prefix):
    """Shell text that prints the state of each of those daemons that is not dead."""
    files = f"$(sed 's|.*|/proc/&/status|' {here(prefix)}.*)"
    return f"grep -hs '^State:.[^Z]' {files}; true"


@pytest.mark.parametrize("resource", ["fork", "mpirun.openmpi", "mpiexec.hydra", "srun"], indirect=True)
def test_daemons_are_gone_before_the_next_task_starts_and_those_of_others_stay(resource):
    spread = {"ranks": 2} | ({"ranks_per_node": 1} if "nodes" in resource else {})
    leavers = [
        {"name": "alone", "command": f"{until('kept.bare.0')}; {escape('left-alone')}"},
        {"name": "launched", "command": f"{until('kept.bare.0')}; {escape('left-launched')}", **spread},
    ]
    look = {"name": "look", "command": f"{survivors('left-*')}; touch {here('looked')}"}
    bystander = {"name": "bystander", "command": f"{escape('kept')}; {until('looked')}; {survivors('kept')}"}
    pipelines = [{"stages": [{"tasks": leavers}, {"tasks": [look]}]}, {"stages": [{"tasks": [bystander]}]}]
    product.run({"resource": resource, "pipelines": pipelines})
    tasks = product.tasks()
    assert len(list(Path().glob("left-*"))) == 3 * len(WAYS)
    assert product.output(tasks["look"]) == ""
    assert product.output(tasks["bystander"]).count("State") == len(WAYS)
    assert not any(is_alive(pid_in(file)) for file in Path().glob("kept.*"))


def test_a_timeout_ends_the_tree_and_term_reaches_a_command_in_another_group():
    polite = """setsid -w sh -c 'trap "echo saved; exit" TERM; sleep 200 & wait'"""
    tasks = [{"name": "slow", "command": f"{escape('left')}; {polite}", "timeout": 2}]
    stages = [{"tasks": tasks}, {"tasks": [{"name": "look", "command": survivors("left")}]}]
    product.run({"resource": LOCAL, "on_failure": "continue", "stages": stages}, status=1)
    assert ends() == {"slow": ("FAILED", "timeout"), "look": ("DONE", None)}
    assert [product.output(task) for task in product.tasks().values()] == ["saved\n", ""]


def test_an_orphan_without_any_mark_lives_until_all_that_could_own_it_have_ended():
    hidden = {"hidden": "(ulimit -Sx unlimited; env -i /usr/bin/setsid {} &);"}
    client = begin(
        LOCAL,
        [
            {"name": "owner", "command": f"{escape('left', hidden)}; {until('go')}"},
            {"name": "other", "command": until("left.hidden.0")},
        ],
    )
    orphan = pid_in("left.hidden.0")
    wait_for(lambda: ends()["other"][0] == "DONE", "the other task to end")
    assert is_alive(orphan)
    Path("go").touch()
    product.finish(client)
    assert not is_alive(orphan)


def test_a_resume_ends_what_a_killed_pilot_and_worker_have_left_and_spares_other_sessions():
    neighbour = begin(LOCAL, [{"command": f"echo $$ >{here('neighbour')}; {until('go')}"}], name="neighbour")
    pid_in("neighbour")
    first = f"{escape('left')}; echo $$ >{here('left.wrapper')}; echo $PPID >{here('worker')}; sleep 200"
    command = f'if [ "$ENSEMBLE_ATTEMPT" = 1 ]; then {first}; else {survivors("left")}; fi'
    client = begin(LOCAL, [{"command": command}], name="victim")
    worker = psutil.Process(pid_in("worker"))
    both = (worker, worker.parent())
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in both:
            process.send_signal(number)
    product.finish(client, 1)
    assert all(is_alive(pid_in(file)) for file in Path().glob("left.*"))

    product.ensemble("resume", "victim")
    assert product.output(product.inspect("victim")["tasks"][0]) == ""
    Path("go").touch()
    product.finish(neighbour)


def test_a_mark_matches_only_its_own_session():
    own, other = process_tags.of_job(str(Path.cwd()), 3), process_tags.of_job(f"{Path.cwd()}-copy", 1)
    earlier = process_tags.of_job(str(Path.cwd()), 1)
    beside = [process_tags.of_job(str(Path.cwd()), number) + 7 for number in (2, 65, 67)]
    given = [earlier + 7, own + 7, other + 7, *beside, "", "junk", "9" * 5000]
    sleepers = [
        subprocess.Popen(["/bin/sleep", "200"], env={process_tags.VARIABLE: str(mark)}) for mark in given
    ]
    try:
        wait_for(lambda: all(process_tree.read(each.pid, "environ") for each in sleepers), "all to start")
        left = process_tags.find(lambda mark: process_tags.is_from_jobs(mark, [1], own), None)
        assert [process.pid for process in left] == [sleepers[0].pid]
        running = process_tags.find(lambda mark: process_tags.is_attempt(mark, own), None)
        assert [process.pid for process in running] == [sleepers[1].pid]
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()


def test_descendants_are_found_where_the_kernel_does_not_list_children(monkeypatch):
    shell = product.start("sh", "-c", "sh -c 'sleep 200 & echo $! >deep; wait' & wait")
    try:
        deep, listed = pid_in("deep"), process_tree.trees([shell.pid])
        monkeypatch.setattr(process_tree, "_KERNEL_LISTS_CHILDREN", False)
        assert process_tree.trees([shell.pid]) == listed == [shell.pid, psutil.Process(deep).ppid(), deep]
    finally:
        os.killpg(shell.pid, signal.SIGKILL)
        shell.communicate()
