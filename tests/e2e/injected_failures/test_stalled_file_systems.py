"""A file system that stops answering holds up the tasks that use it, and nothing else."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

from tests.support import product
from tests.support.injected_failures import ends, here
from tests.support.needs import need, unavailable
from tests.support.resources import LOCAL, SLURM
from tests.support.waiting import until, wait_for

NODE_TIMEOUT = 3


class Mount:
    """A FUSE mount without caches. It holds `echo`, `sh`, and the script `solver`."""

    def __init__(self):
        self.path, self.source = here("mount"), here("source")
        self.path.mkdir()
        self.source.mkdir()
        for program in ("echo", "sh"):
            shutil.copy(shutil.which(program), self.source)
        write_script(self.source / "solver", "/bin/sh")
        uncached = "attr_timeout=0,entry_timeout=0,negative_timeout=0"
        self.server = subprocess.Popen(
            ["bindfs", "-f", "--no-allow-other", "-o", uncached, self.source, self.path]
        )
        wait_for(lambda: self.path.is_mount() or self.server.poll() is not None, "the mount")

    @contextlib.contextmanager
    def stalled(self):
        """Stalls it once a task has written `ready`, and then makes the file `go`."""
        product.wait_for_file("ready")  # The checks before the queue read it too.
        self.server.send_signal(signal.SIGSTOP)
        os.waitpid(self.server.pid, os.WUNTRACED)
        try:
            Path("go").touch()
            yield
        finally:
            self.server.send_signal(signal.SIGCONT)


@pytest.fixture
def mount(_own_environment, monkeypatch):
    need("bindfs")
    monkeypatch.setenv("ENSEMBLE_NODE_TIMEOUT", str(NODE_TIMEOUT))
    made = Mount()
    if made.server.poll() is not None:
        unavailable("needs the right to mount a FUSE file system")
    yield made
    made.server.terminate()  # It unmounts.
    made.server.wait()


def write_script(path, interpreter):
    path.write_text(f'#!{interpreter}\necho "$@"\n')
    path.chmod(0o755)
    return str(path)


def gate():
    return {"name": "gate", "command": f"echo >{here('ready')}; {until('go')}"}


def short_tasks(name):
    """So many that the worker changes to its way of starting very short tasks."""
    return {"name": name + "{{n}}", "sweep": {"n": {"from": 1, "to": 20}}, "command": "/bin/true"}


def pipeline(*stages):
    return {"stages": [{"tasks": tasks} for tasks in stages]}


def begin(resource, *pipelines):
    document = {"resource": resource, "on_failure": "continue", "pipelines": list(pipelines)}
    return product.start(*product.COMMAND, "run", product.write(document))


def users_of(mount, suffix):
    """Tasks that each need the mount in another way, and print 1."""
    tasks = {
        "program": {"command": f"{mount.path}/echo", "arguments": [1]},
        "script": {"command": f"{mount.path}/solver 1"},
        "interpreter": {"command": write_script(here("script"), mount.path / "sh"), "arguments": [1]},
        "directory": {"command": "echo 1", "sandbox": f"{mount.path}/plain{suffix}"},
        "shell_directory": {"command": "true && echo 1", "sandbox": f"{mount.path}/shell{suffix}"},
        "output": {"command": "echo 1", "stdout": f"{mount.path}/out{suffix}", "stall_timeout": 100},
    }
    return [{"name": name + suffix, **fields} for name, fields in tasks.items()]


@pytest.mark.parametrize("resource", [LOCAL | {"cpus": 16}, SLURM], ids=["local", "slurm"])
def test_the_run_waits_for_a_stalled_file_system_while_other_tasks_go_on(resource, mount, request):
    if resource is SLURM:
        # A bed's nodes see only the mounts that are older than they are.
        request.getfixturevalue("disposable_slurm")
    ranks = {
        "name": "ranks",
        "command": '[ "$ENSEMBLE_RANK" = 1 ] || echo 1',
        "ranks": 2,
        "sandbox": f"{mount.path}/ranks",
    }
    first, second = [*users_of(mount, "_first"), ranks], users_of(mount, "_after_short_tasks")
    client = begin(
        resource,
        pipeline([gate()], first),
        pipeline([{"command": f"{until('go')}; sleep 1"}], [short_tasks("before")], second),
        pipeline(
            [{"command": f"{until('go')}; sleep {2 * NODE_TIMEOUT}"}],
            [short_tasks("during")],
            [{"command": f"echo >{here('others_done')}", "ranks": 2}],
        ),
    )
    with mount.stalled():
        product.wait_for_file("others_done")
        assert sorted(os.listdir(mount.source)) == ["echo", "sh", "solver"]
    assert "lost" not in product.finish(client).stderr
    tasks = product.tasks()
    assert {(task["state"], task["attempts"]) for task in tasks.values()} == {("DONE", 1)}
    assert {product.output(tasks[task["name"]]) for task in first + second} == {"1\n"}


def test_a_timeout_ends_a_task_that_waits_for_a_file_system(mount):
    failing = {"name": "failing", "command": f"{gate()['command']}; exit 3", "sandbox": f"{mount.path}/own"}
    tasks = [task | {"timeout": 1} for task in users_of(mount, "")]
    client = begin(LOCAL, pipeline([{"name": "gate", "command": until("go")}], tasks), pipeline([failing]))
    with mount.stalled():
        timed_out = {task["name"]: ("FAILED", "timeout") for task in tasks}
        wait_for(lambda: timed_out.items() <= ends().items(), "the tasks to time out")
    product.finish(client, 1)
    assert ends() == timed_out | {"gate": ("DONE", None), "failing": ("FAILED", "exit")}
    assert not product.processes()


def test_a_run_is_canceled_while_its_file_system_stalls(mount):
    tasks = users_of(mount, "")
    client = begin(LOCAL, pipeline([gate()], [*tasks, {"command": f"echo >{here('begun')}"}]))
    with mount.stalled():
        product.wait_for_file("begun")
        product.ensemble("cancel", "last")
        product.finish(client, None)
        assert not product.processes()
    assert {ends()[task["name"]] for task in tasks} == {("CANCELED", "canceled")}


def test_calls_go_on_while_the_interpreter_of_others_stalls(mount):
    venv.create(mount.source / "env", symlinks=True)
    script = f"""
        import os, time
        from pathlib import Path
        from ensemble import Executor

        with Executor(cpus=2, python_envs={{"slow": "{mount.path}/env"}}) as pool:
            # `submit` looks at the environment too, so the call is queued before the stall, behind this one.
            gate = pool.options(cores_per_rank=2).submit(os.system, "{until("go")}")
            while not gate.running():
                time.sleep(0.05)
            waiting = pool.options(python_env="slow").submit(abs, -2)
            Path("ready").write_text("yes")
            pool.submit(time.sleep, {2 * NODE_TIMEOUT}).result()
            Path("others_done").write_text(f"{{sum(pool.map(abs, range(100)))}} {{waiting.done()}}")
            print(waiting.result())
    """
    client = product.start(sys.executable, product.write(script, "script.py"))
    with mount.stalled():
        assert product.wait_for_file("others_done") == "4950 False"
    assert product.finish(client).stdout.splitlines()[-1] == "2"


def test_the_whole_run_waits_for_the_file_system_of_its_session(mount):
    (mount.source / "sessions").mkdir()
    Path("sessions").symlink_to(mount.path / "sessions")
    outlasting = {"command": f"{until('go')}; sleep {2 * NODE_TIMEOUT}; echo >{here('outlasted')}"}
    # Neither its output nor its directory may be on the mount, and it has to have begun before the stall.
    outlasting |= {"sandbox": str(here("own")), "pre_exec": [f"echo >{here('begun')}"]}
    first = gate() | {"pre_exec": [until("begun")]}
    client = begin(LOCAL, pipeline([first], [short_tasks("after")]), pipeline([outlasting]))
    with mount.stalled():
        product.wait_for_file("outlasted")
    assert "lost" not in product.finish(client).stderr
    assert {(task["state"], task["attempts"]) for task in product.tasks().values()} == {("DONE", 1)}


@pytest.mark.parametrize(("what", "stall", "work"), [("session", 7, 1), ("sandbox", 4, 3)])
def test_a_stall_before_a_task_begins_is_no_part_of_its_timeout(what, stall, work, mount, monkeypatch):
    task = {"command": f"sleep {work}", "timeout": 6}
    if what == "session":
        monkeypatch.setenv("ENSEMBLE_SESSIONS", str(mount.path))
    else:
        task["sandbox"] = f"{mount.path}/late"
    client = begin(LOCAL, pipeline([gate()], [task]))
    with mount.stalled():
        time.sleep(stall)
    product.finish(client)
