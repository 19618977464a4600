"""Runs real tasks on many real workers against one real pilot, all on this computer, and measures the pilot.

python -m benchmarks.many_workers [--workers 1000] [--tasks 20000] [--json FILE] [--profile FILE]

The job goes through the tests' stand-ins for PBS and mpiexec, which need root. Each worker has a host name and a
process table of its own, and reaches the pilot over loopback. All share this computer's CPUs, so times by the
clock mostly say how long the workers take; the pilot's CPU times are its own.
"""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import yaml

from ensemble.journal.reader import JournalReader
from ensemble.model.states import DONE
from ensemble.session.directory import Session
from tests.support.standins.spool import Job, Spool

PROGRAMS = Path(__file__).resolve().parents[1] / "tests/support/standins/bin"
PROBE = Path(__file__).with_name("loop_probe.py")
MB_A_NODE = 19
"""A little more than a worker, its supervisor and its helpers take."""
_PROJECT, _QUEUE = "benchmark", "batch"
_MINUTES = 30


class Sample(NamedTuple):
    time: float
    cpu: float
    """The seconds that the pilot has used until then."""


def submit(directory: Path, workers: int, tasks: int) -> tuple[Session, Job]:
    """Queues a job that is held: the tasks, between two that each wait until a named pipe has been opened."""
    (spool := directory / "spool").mkdir()
    path = os.pathsep.join([str(PROGRAMS), str(Path(sys.executable).parent), os.environ["PATH"]])
    site = {
        "system": "pbs", "history": True, "queues": [_QUEUE], "projects": [_PROJECT], "required": [],
        "prefix": "cn", "home": str(spool), "path": path, "hardware": "cores=2",
    }  # fmt: skip
    (spool / "site.json").write_text(json.dumps(site))
    (spool / "hold").touch()
    machine = {
        "node": {"cores_per_socket": 2, "memory_mb": 1000},
        "batch": {"system": "pbs"},
        "launch": {"method": "pals"},
    }
    (directory / "machine.yaml").write_text(yaml.safe_dump(machine))

    def gate(name: str) -> dict[str, Any]:
        os.mkfifo(directory / name)
        return {"name": name, "command": shlex.join(["cat", str(directory / name)])}

    sweep = {"name": "t{{n}}", "sweep": {"n": {"from": 1, "to": tasks}}, "command": "/bin/true"}
    resource = {"project": _PROJECT, "queue": _QUEUE, "nodes": workers, "walltime": _MINUTES}
    study = {
        "resource": {"resource": str(directory / "machine.yaml"), **resource},
        "stages": [{"tasks": [each]} for each in (gate("first"), sweep | {"sandbox": False}, gate("last"))],
    }
    (directory / "run.yaml").write_text(yaml.safe_dump(study))
    variables = {
        "PATH": path,
        "STANDIN_SPOOL": str(spool),
        "STANDIN_OWN_PROCESS_TABLES": "y",
        "ENSEMBLE_SESSIONS": str(directory / "sessions"),
    }
    argv = [sys.executable, "-m", "ensemble", "run", "--detach", "run.yaml"]
    done = subprocess.run(argv, cwd=directory, env=os.environ | variables, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"error: the job was not submitted:\n{done.stderr.decode()}")
    (settings,) = directory.glob("sessions/*/session.json")
    return Session(settings.parent), Spool(spool).jobs()[0]


def add_probe(session: Session, rounds: Path, profile: str) -> None:
    """Has the pilot of a job that has not started time its loop."""
    with zipfile.ZipFile(session.code) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    call = f"__import__({PROBE.stem!r}).install({str(rounds)!r}, {profile!r})"
    files["__main__.py"] = f"import sys\nif sys.argv[1] == 'pilot': {call}\n".encode() + files["__main__.py"]
    with zipfile.ZipFile(session.code, "w") as archive:
        for name, data in (files | {PROBE.name: PROBE.read_bytes()}).items():
            archive.writestr(name, data)


def wait_for(find: Callable[[], Any], job: Job, session: Session) -> Any:
    """Returns what `find` does once that is true. The job's walltime limits the wait."""
    while not (found := find()):
        if job.read()["state"] == "ended":
            sys.exit(f"error: the job has ended early:\n{session.log.read_text()[-2000:]}")
        time.sleep(0.02)
    return found


def pilot_of(session: Session) -> psutil.Process | None:
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [])[3:5] == [str(session.code), "pilot"]:
            return process
    return None


def writing_end(pipe: Path) -> int | None:
    """Opens a named pipe, if its task has."""
    with contextlib.suppress(OSError):
        return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
    return None


def sample(pilot: psutil.Process) -> Sample:
    return Sample(time.time(), sum(pilot.cpu_times()[:2]))


def memory_of_nodes(pilot: psutil.Process) -> int:
    """Returns the bytes of all processes below the pilot, with what they share counted once."""
    total = 0
    for process in pilot.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def running(job: Job) -> Iterator[None]:
    """Lets the job start, and waits for its end after the block. If that fails, the job is canceled."""
    (job.directory.parent / "hold").unlink()
    try:
        yield
    except BaseException:
        job.ask("cancel")
        raise
    finally:
        while job.read()["state"] != "ended":
            time.sleep(0.02)


def check(session: Session, job: Job, workers: int, tasks: int) -> Counter[str]:
    """Returns how many tasks each node has run, if all were done at the first attempt and all nodes took part."""
    state = JournalReader(session.directory).replay()
    done = [task for task in state.tasks.values() if task.state == DONE and task.attempts == 1]
    by_node = Counter(task.layout.node_names[0] for task in done if task.layout and task.spec.logged)
    if (state.state, by_node.total(), len(by_node)) != (DONE, tasks, workers):
        found = f"{by_node.total():,} tasks were done at once, on {len(by_node):,} nodes"
        sys.exit(f"error: the session is {state.state}; {found}:\n{session.log.read_text()[-2000:]}")
    if leftovers := job.read()["leftovers"]:
        sys.exit(f"error: the job has left {len(leftovers)} processes, such as {leftovers[0]}")
    return by_node


def measure(directory: Path, options: argparse.Namespace) -> dict[str, float]:
    session, job = submit(directory, options.workers, options.tasks)
    add_probe(session, directory / "rounds.json", options.profile and os.path.abspath(options.profile))
    began = time.time()
    with running(job):
        pilot = wait_for(lambda: pilot_of(session), job, session)
        gate = wait_for(lambda: writing_end(directory / "first"), job, session)
        joined = sample(pilot)
        time.sleep(options.idle_seconds)
        idled = sample(pilot)
        os.close(gate)
        gate = wait_for(lambda: writing_end(directory / "last"), job, session)
        worked = sample(pilot)
        figures = {
            "pilot_mb": pilot.memory_info().rss / 1e6,
            "descriptors": pilot.num_fds(),
            "mb_a_node": memory_of_nodes(pilot) / options.workers / 1e6,
        }
        last_task_ended = time.time()
        os.close(gate)
    figures["shutdown_seconds"] = time.time() - last_task_ended
    by_node = check(session, job, options.workers, options.tasks)
    rounds = json.loads((directory / "rounds.json").read_text())
    rounds = [each for each in rounds if joined.time <= each[0] < worked.time]
    return figures | {
        "join_seconds": joined.time - began,
        "join_cpu_seconds": joined.cpu,
        "idle_cpu_share": (idled.cpu - joined.cpu) / (idled.time - joined.time),
        "work_seconds": worked.time - idled.time,
        "cpu_seconds_a_task": (worked.cpu - idled.cpu) / options.tasks,
        "longest_round_seconds": max((each[1] for each in rounds), default=0),
        "longest_round_cpu_seconds": max((each[2] for each in rounds), default=0),
        "fewest_on_a_node": min(by_node.values()),
        "most_on_a_node": max(by_node.values()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--idle-seconds", type=float, default=18, help="three heartbeats by default")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--profile", default="", metavar="FILE", help="for pstats; it slows the pilot")
    options = parser.parse_args()
    if not 2 <= 2 * options.workers <= options.tasks or options.idle_seconds <= 0:
        parser.error("it needs a worker, two tasks for each, and some idle time")
    if os.geteuid():
        parser.error("it needs root, to give the nodes their names")
    if (needed := options.workers * MB_A_NODE) > (free := psutil.virtual_memory().available // 10**6):
        parser.error(f"{options.workers:,} workers need {needed:,} MB, and {free:,} MB are free")
    with tempfile.TemporaryDirectory() as directory:
        found = measure(Path(directory).resolve(), options)
    print(
        f"{options.workers:,} workers of {found['mb_a_node']:.1f} MB have run {options.tasks:,} tasks, "
        f"{found['fewest_on_a_node']:,} to {found['most_on_a_node']:,} each, in {found['work_seconds']:.1f} s\n"
        f"  until all had joined: {found['join_seconds']:.1f} s, "
        f"with {found['join_cpu_seconds']:.2f} s of the pilot's CPU\n"
        f"  the pilot's CPU time: {1e6 * found['cpu_seconds_a_task']:.0f} microseconds a task; "
        f"{found['idle_cpu_share']:.2%} of a CPU while idle\n"
        f"  the longest round of its loop: {1e3 * found['longest_round_seconds']:,.0f} ms by the clock, "
        f"{1e3 * found['longest_round_cpu_seconds']:,.0f} ms of CPU\n"
        f"  its memory: {found['pilot_mb']:.0f} MB; its open files: {found['descriptors']:,}\n"
        f"  from the last task's end to the job's: {found['shutdown_seconds']:.1f} s"
    )
    if options.json:
        options.json.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
