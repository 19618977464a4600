"""A local pilot is started before the client has checked anything, and must be as any other."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import product
from tests.support.injected_failures import is_alive
from tests.support.waiting import wait_for

NO_COMMAND = "error: stdin: there is no command in it. Write one on each line."
LOOK = "env -0 >env; grep -E 'Sig(Ign|Blk)|Umask' /proc/self/status >status; ls /proc/self/fd >descriptors"


def is_preloaded(process):
    return any(word.endswith("/pilot/preload.py") for word in process.cmdline())


def test_its_tasks_start_as_those_of_a_pilot_that_the_script_has_started():
    def seen(name, **resource):
        tasks = [{"command": f"{LOOK}; cat /proc/$PPID/cmdline >parent", "workdir": name}]
        Path(name).mkdir()
        product.run({"resource": {"resource": "local.localhost", **resource}, "tasks": tasks})
        files = {file.name: file.read_text() for file in Path(name).iterdir()}
        names = {entry.partition("=")[0] for entry in files.pop("env").split("\0")}
        return (
            "preload.py" in files.pop("parent"),
            {n for n in names if not n.lower().startswith("_ens_")},
            files,
        )

    early, late = seen("early"), seen("late", setup=[":"])
    assert (early[0], late[0]) == (True, False)
    assert early[1:] == late[1:]


@pytest.fixture
def checking():
    """Yields a client that waits for its list of commands, and the processes that it has started ahead."""
    client = product.start(*product.COMMAND, "run", "--each-line", "-", stdin=subprocess.PIPE)
    family = lambda: psutil.Process(client.pid).children(recursive=True)  # noqa: E731
    wait_for(lambda: [each.cmdline()[-1:] for each in family()][2:] == [["worker"]], "a pilot and a worker")
    client.stdin.write("# More than a pipe holds, so the client has begun to read.\n" * 2000)
    client.stdin.flush()
    waiting = family()
    assert all(map(is_preloaded, waiting))
    yield client, waiting
    for each in (client, *waiting):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def await_that_nothing_is_left(processes):
    wait_for(lambda: not any(is_alive(each.pid) for each in processes), "their end")
    assert os.listdir() == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_they_end_with_a_client_that_is_killed_while_it_checks(checking, number):
    client, waiting = checking
    client.send_signal(number)
    product.finish(client, -number)
    await_that_nothing_is_left(waiting)


@pytest.mark.parametrize("ending", ["refusal", "Ctrl-C"])
def test_a_client_that_starts_no_job_ends_them_however_slowly_they_load(checking, ending):
    client, waiting = checking
    for each in waiting[1:]:
        each.suspend()
    if ending == "Ctrl-C":
        os.killpg(client.pid, signal.SIGINT)
        client.wait()
    said = product.finish(client, {"refusal": 2, "Ctrl-C": 130}[ending]).stderr
    assert said.strip() == ("" if ending == "Ctrl-C" else NO_COMMAND)
    await_that_nothing_is_left(waiting)


def test_an_upgrade_reaches_neither_a_running_pilot_nor_only_half_of_one():
    """What the pilot loads late comes from its session, and code that is newer than it is not mixed with its own."""
    for package in ("ensemble", "launch_methods", "resource_configs"):
        shutil.copytree(product.ROOT / package, f"installed/{package}")
    program = """
import json, os, sys, time
from ensemble import standby
from ensemble.session import snapshot

time.sleep(0.02)
with standby.kept():
    os.mkdir(session := os.path.abspath(sys.argv[1]))
    if sys.argv[1] == "upgraded":
        os.utime(snapshot.__file__, ns=(0, os.stat(snapshot.__file__).st_mtime_ns))
    snapshot._MAIN = "import ensemble.states as late; print(late.__file__, flush=True)"
    snapshot.write(snapshot.Path(session, "ensemble.pyz"))
    with open(script := f"{session}/job.sh", "w") as stream:
        stream.write(f"${standby.VARIABLE} /bin/bash {session}/start.sh pilot {session} 1")
    shell = standby.run(script, os.environ)
    print(json.dumps(shell and shell.wait()))
"""
    environment = os.environ | {"PYTHONPATH": str(Path("installed").absolute())}

    def status(name):
        return json.loads(
            product.finish(product.start(sys.executable, "-c", program, name, env=environment)).stdout
        )

    assert status("same") == 0
    assert set(Path("same/pilot.log").read_text().split()) == {
        f"{Path.cwd()}/same/ensemble.pyz/ensemble/states.pyc"
    }
    assert status("upgraded") is None
