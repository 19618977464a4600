"""Tasks without a shell or a sandbox, tasks that are prefetched by a worker, and MPI tasks that a worker starts."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support import product
from tests.support.needs import need
from tests.support.waiting import until, wait_for

SHOW = "import json, os; print(json.dumps([dict(os.environ), sorted(os.sched_getaffinity(0)), os.getcwd()]))"
MOVE = "export CUDA_VISIBLE_DEVICES=7; taskset -cp 0-1023 $$ >/dev/null"


def many(number, **fields):
    return {"sweep": {"n": {"from": 1, "to": number}}, "name": "t{{n}}", **fields}


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_a_lone_rank_gets_what_the_wrapper_would_give_it_with_a_shell_or_without(where, request, monkeypatch):
    resource = {"resource": "local.localhost", "gpus": 2}
    if where == "slurm":
        request.getfixturevalue("slurm")
        resource = {"resource": "generic.slurm", "nodes": 1, "walltime": 5}
    monkeypatch.setenv("OMP_PLACES", "sockets")
    task = {"command": sys.executable, "arguments": ["-c", SHOW], "gpus_per_rank": 2, "openmp": True}
    task |= {"environment": {"OMP_PROC_BIND": "close", "ODD": "a 'b' *"}}
    stages = [
        {"tasks": [task | {"name": "direct"}]},
        {"tasks": [task | {"name": "wrapped", "pre_launch": ":"}]},
        {"tasks": [task | {"name": "scripted", "pre_exec": ":"}]},
        {"tasks": [task | {"name": "moved", "pre_exec": MOVE}]},
    ]
    done = product.run({"resource": resource, "stages": stages})
    assert "A task sets CUDA_VISIBLE_DEVICES=7" in done.stdout + done.stderr

    def seen(text):
        text = re.sub(r"(task|stage)\.\d+|direct|wrapped|scripted|moved", "it", text)
        variables, cpus, directory = json.loads(text)
        return (
            {k: v for k, v in variables.items() if k not in ("_", "SHLVL", "OLDPWD", "ENSEMBLE_MARK")},
            cpus,
            directory,
        )

    tasks = product.tasks()
    expected = seen(product.output(tasks.pop("wrapped")))
    own = {k: v for k, v in expected[0].items() if k.startswith(("ENSEMBLE", "RP_", "CUDA", "ODD"))}
    for task in tasks.values():
        assert seen(product.output(task)) == expected
        script = Path(task["sandbox"], f"{task['uid']}.rank.sh")
        variables, _, directory = seen(subprocess.check_output([script], text=True))
        assert variables.items() >= own.items() and directory == expected[2]


def test_no_shell_stands_between_the_worker_and_the_command():
    parent = "import os; print(open(f'/proc/{os.getppid()}/cmdline').read())"
    product.run({"tasks": [{"command": sys.executable, "arguments": ["-c", parent]}]})
    assert "worker" in product.output(product.inspect()["tasks"][0])


def test_commands_are_found_as_the_wrapper_finds_them(monkeypatch):
    for name, text in {
        "beside": "#!/bin/sh\necho beside",
        "no bang": "echo no bang $1",
        "locked": "",
    }.items():
        Path(name).write_text(text)
        Path(name).chmod(0o644 if name == "locked" else 0o755)
    monkeypatch.setenv("BASH_FUNC_ls%%", "() { echo function; }")
    commands = ["beside", "./beside x", "no bang", "ls", "./locked", "./absent", "/etc"]
    tasks = [
        {"name": f"{kind}{i}", "command": command, "arguments": ["arg"], **more}
        for kind, more in (("direct", {}), ("wrapped", {"pre_exec": ":"}))
        for i, command in enumerate(commands)
    ]
    product.run({"tasks": tasks}, status=1)
    ends = [
        (product.output(task), task["exit_code"], task["cause"] and task["cause"]["kind"])
        for task in product.tasks().values()
    ]
    assert ends[: len(commands)] == ends[len(commands) :]
    assert [end[0] for end in ends[:4]] == ["beside\n", "beside\n", "no bang arg\n", "function\n"]
    assert {end[2] for end in ends[4:7]} == {"not_found"}


def test_a_command_that_replaces_its_shell_fails_with_the_cause_that_the_shell_would_give():
    for name, text in {"calls": "absent", "crashes": "kill -SEGV $$", "fails": "exit 3"}.items():
        Path(product.write(f"#!/bin/sh\n{text}", name)).chmod(0o755)
    cases = [
        {"command": command, "pre_exec": entry}
        for entry in (". /dev/null", "PATH=$PATH:/opt", ". /dev/null; PATH=$PATH:/opt")
        for command in ("calls", "crashes", "fails", "uname")
    ]
    tasks = [case | more for more in ({}, {"post_exec": ":"}) for case in cases]
    product.run({"tasks": tasks}, status=1)
    ends = [
        (task["exit_code"], task["cause"] and task["cause"]["message"]) for task in product.inspect()["tasks"]
    ]
    assert ends[: len(cases)] == ends[len(cases) :]
    assert [code for code, _ in ends[:4]] == [127, 139, 3, 0] and "changed PATH" in ends[8][1]


def test_a_final_redirection_needs_no_shell_and_does_what_it_does_in_one():
    for name, start in (("both", "#!/bin/sh\n"), ("no-bang", ""), ("odd > name", "#!/bin/sh\n")):
        Path(product.write(f'{start}echo out "$@"; echo err >&2', name)).chmod(0o755)
    plain = [
        "both 2 > file", "both >>file", "both > new 2>&1", "both >/dev/null", "no-bang >> file 2>&1", "odd > name",
        "absent > file", "both > absent/file", "both > .",
    ]  # fmt: skip
    commands = [*plain, "both 2>file", "both > /dev/stderr"]
    product.write("earlier\n", "file")
    tasks = [
        {
            "name": f"{kind}{i}",
            "command": command,
            "arguments": ["arg"],
            "upload_input_data": ["file"],
            **more,
        }
        for kind, more in (("direct", {}), ("wrapped", {"pre_exec": ":"}))
        for i, command in enumerate(commands)
    ]
    product.run({"tasks": tasks}, status=1)

    def outcome(task):
        files = {each.name: each.read_text() for each in Path(task["sandbox"]).glob("[fn]*")}
        has_error_line = "err" in Path(task["stderr"]).read_text().split()
        return (
            files,
            product.output(task),
            has_error_line,
            task["exit_code"],
            task["cause"] and task["cause"]["kind"],
        )

    found = list(product.tasks().values())
    assert list(map(outcome, found[: len(commands)])) == list(map(outcome, found[len(commands) :]))
    assert outcome(found[1])[0] == {"file": "earlier\nout arg\n"}
    scripts = [Path(task["sandbox"], f"{task['uid']}.rank.sh").read_text() for task in found[: len(commands)]]
    assert ["needs no shell" in script for script in scripts] == [command in plain for command in commands]
    assert scripts[2].endswith("both arg >new 2>&1\n")


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_without_a_sandbox_there_are_no_files_and_inspect_shows_the_output(where, request):
    need("mpirun")
    resource = {"resource": "local.localhost", "cpus": 2}
    if where == "slurm":
        request.getfixturevalue("slurm")
        resource = {"resource": "generic.slurm", "nodes": 2, "walltime": 5}
    tasks = [
        {"name": "plain", "command": "echo plain words"},
        {"name": "shell", "command": 'printf "in $PWD"; echo oops >&2; exit 3', "pre_exec": "true"},
        {"name": "ranks", "command": "echo rank $ENSEMBLE_RANK", "ranks": 2},
        {"name": "flood", "command": "head -c 3000000 /dev/urandom; printf '\\nthe end\\n'"},
    ]
    done = product.run({"resource": resource, "defaults": {"sandbox": False}, "tasks": tasks}, status=1)
    session = Path(product.inspect()["directory"])
    assert [*session.glob("sandbox/*"), *session.glob("launches/*")] == []
    assert "| oops" in done.stdout and product.tasks()["shell"]["exit_code"] == 3
    shown = {task["name"]: product.ensemble("inspect", "last", task["name"]).stdout for task in tasks}
    assert "| plain words" in shown["plain"] and "oops" not in shown["plain"]
    assert f"| in {session}/sandbox" in shown["shell"]
    assert "| rank 0" in shown["ranks"] and "| rank 1" in shown["ranks"] and "| the end" in shown["flood"]
    for name, words in (("plain", b"plain words"), ("ranks", b"rank 1")):
        assert words in Path(product.tasks()[name]["stdout"]).read_bytes()


def test_prefetched_tasks_run_once_each_and_where_the_journal_says():
    task = many(600, command="grep Cpus_allowed_list /proc/self/status", sandbox=False)
    product.run({"stages": [{"tasks": [task]}, {"tasks": [{"name": "after", "command": "true"}]}]})
    *tasks, after = product.tasks().values()
    lines = [line.split() for line in Path(tasks[0]["stdout"]).read_text().splitlines()]
    assert sorted((line[0], [int(line[-1])]) for line in lines) == [
        (t["uid"], t["ranks"][0]["cpus"]) for t in tasks
    ]
    by_cpu = defaultdict(list)
    for each in tasks:
        by_cpu[tuple(each["ranks"][0]["cpus"])].append((each["started"], each["ended"]))
    pairs = [pair for times in by_cpu.values() for pair in pairwise(sorted(times))]
    assert all(earlier[1] <= later[0] for earlier, later in pairs)
    assert after["started"] >= max(each["ended"] for each in tasks)


def test_short_tasks_get_their_own_variables_and_none_of_the_task_before():
    kinds = {"a": {"A": "{{n}}"}, "b": {"B": "{{n}}"}, "c": {}}
    tasks = [
        many(20, name=kind + "{{n}}", command="/usr/bin/env", environment=own) for kind, own in kinds.items()
    ]
    wrapped = {"name": "w0", "command": "/usr/bin/env", "pre_exec": ":"}
    stages = [{"tasks": tasks}, {"tasks": [wrapped]}, {"tasks": [{"name": "c0", "command": "/usr/bin/env"}]}]
    product.run({"resource": {"resource": "local.localhost", "cpus": 1}, "stages": stages})
    for name, task in product.tasks().items():
        seen = dict(line.partition("=")[::2] for line in product.output(task).splitlines())
        own = dict.fromkeys(kinds.get(name[0], ()), name[1:])
        assert {key: seen[key] for key in seen.keys() & {"A", "B"}} == own
        assert seen["RP_TASK_ID"] == task["uid"]


def test_prefetching_does_not_leave_tasks_behind_a_long_one():
    """The long task waits for one that comes after it in line."""
    Path("wait").write_text(f"#!/bin/sh\n{until('last')}")
    Path("wait").chmod(0o755)
    tasks = [many(100, command="true"), {"command": "./wait"}, {"command": "./wait"}]
    tasks += [many(20, command="true"), {"command": "touch", "arguments": [str(Path.cwd() / "last")]}]
    product.run({"resource": {"resource": "local.localhost", "cpus": 3}, "tasks": tasks})
    assert product.inspect()["state"] == "DONE"


def test_a_cancel_among_prefetched_tasks_loses_and_repeats_none():
    product.run({"tasks": [many(4000, command="echo", sandbox=False)]}, "--detach")
    wait_for(lambda: any(Path().glob("sessions/*/logs/*")), "the first tasks")
    product.ensemble("cancel", "last")
    done = {task["uid"] for task in product.inspect()["tasks"] if task["state"] == "DONE"}
    product.ensemble("resume", "last")
    (log,) = Path().glob("sessions/*/logs/*")
    runs = Counter(line.split()[0] for line in log.read_text().splitlines())
    assert len(runs) == 4000 and {runs[uid] for uid in done} == {1}


def steps():
    """Each step's own number tells how many came before it."""
    return int(product.output(product.tasks()["count"]).split()[0])


COUNT = {"tasks": [{"name": "count", "command": "echo $SLURM_STEP_ID", "ranks": 2, "ranks_per_node": 1}]}


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_small_mpi_tasks_are_started_by_their_nodes(slurm, allreduce, mpi):
    resource = {"resource": "generic.slurm", "nodes": 2, "walltime": 5, "node_local_mpi": f"mpirun.{mpi}"}
    task = many(6, command=str(allreduce(mpi)), ranks=2, cores_per_rank=2, post_exec="echo job $SLURM_JOB_ID")
    product.run({"resource": resource, "stages": [{"tasks": [task]}, COUNT]})
    *tasks, _ = product.tasks().values()
    assert {task["ranks"][0]["node"] for task in tasks} == {"node1", "node2"}
    for task in tasks:
        text = product.output(task)
        assert text.count("sum=3") == text.count(task["ranks"][0]["node"]) == 2, text
    assert steps() == 1


def test_many_small_mpi_tasks_are_so_by_default_where_the_plugin_says_which_mpi(slurm):
    need("mpirun")
    plugin = "pmi2" if b"HYDRA" in subprocess.check_output(["mpirun", "--version"]) else "pmix"
    document = {"resource": {"resource": "generic.slurm", "nodes": 2, "walltime": 5, "mpi": plugin}}

    def methods(number, **more):
        file = product.write(
            {"resource": document["resource"] | more, "tasks": [many(number, command="true", ranks=2)]}
        )
        return {
            task["launch_method"]
            for task in json.loads(product.ensemble("plan", file, "--json").stdout)["tasks"]
        }

    assert (methods(49), methods(50), methods(50, node_local_mpi=False)) == ({"srun"}, {"mpirun"}, {"srun"})
    assert methods(50, mpi="pmi2" if plugin == "pmix" else "pmix") == {"srun"}


@pytest.mark.parametrize("where", ["local", "slurm"])
def test_use_of_cpu_and_memory_is_measured_on_the_nodes(where, request):
    need("mpirun")
    resource, spread = {"resource": "local.localhost", "cpus": 4}, {}
    if where == "slurm":
        request.getfixturevalue("slurm")
        resource, spread = {"resource": "generic.slurm", "nodes": 2, "walltime": 5}, {"ranks_per_node": 1}
    burn = "import time; x = b'x' * 200_000_000\nwhile time.process_time() < 0.6: pass\ntime.sleep(2.5)"
    task = {"command": sys.executable, "arguments": ["-c", burn]}
    tasks = [
        task | {"name": "one"},
        task | {"name": "two", "ranks": 2, **spread},
        {"name": "idle", "command": "sleep 1"},
    ]
    product.run({"resource": resource, "tasks": tasks})
    one, two, idle = (
        (task["usage"]["cpu_seconds"], task["usage"]["peak_mb"]) for task in product.tasks().values()
    )
    assert 0.6 <= one[0] < 1 and 1.1 <= two[0] < 2.2 and idle[0] < 0.1
    assert 190 < one[1] < 260 and 190 < two[1] < 260 and idle[1] < 60


def test_many_slots_work_under_a_low_limit_on_open_files():
    document = {
        "resource": {"resource": "local.localhost", "cpus": 200},
        "tasks": [many(300, command="sleep 0.3; echo $RP_TASK_ID", sandbox=False)],
    }
    argv = ("bash", "-c", 'ulimit -n 256; exec "$@"', "-", *product.COMMAND, "run", product.write(document))
    product.finish(product.start(*argv))
    assert len(set(Path(product.tasks()["t1"]["stdout"]).read_text().splitlines())) == 300
    assert os.listdir(product.tasks()["t1"]["sandbox"]) == []


def test_an_mpirun_that_contradicts_the_plugin_gets_a_warning(slurm):
    need("mpirun.openmpi")
    Path("mpirun").symlink_to(shutil.which("mpirun.openmpi"))
    resource = {"resource": "generic.slurm", "walltime": 5, "mpi": "pmi2", "node_local_mpi": True}
    file = product.write({"resource": resource, "tasks": [{"command": "true", "ranks": 2}]})
    done = product.ensemble(
        "plan", file, "--json", env=os.environ | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    )
    assert "`mpi` is pmi2, as for MPICH" in done.stdout
