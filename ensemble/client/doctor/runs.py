"""The doctor's tasks, and a run of them on this computer or in the job that this process is in."""

import json
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from shlex import quote
from typing import Any, NamedTuple

from ensemble import paths
from ensemble.client.doctor import devices
from ensemble.client.follow import Follower, Signals
from ensemble.client.job import target
from ensemble.client.job.request import RunRequest
from ensemble.client.python.calls import Calls
from ensemble.client.python.environments import Environments
from ensemble.client.submit import submit
from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.session import store
from ensemble.session.directory import Session
from ensemble.views import outputs, phrases
from ensemble.views.progress import Progress
from ensemble.workflow.compile import Workflow
from ensemble.workflow.fields import Verbatim
from ensemble.workflow.objects import Compiler
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.task import Task
from resource_configs.topology import Topology

COMMAND, CALL, ACROSS, SPREAD, SINGLE, WORLD = "command", "call", "across", "ranks", "single", "mpi"
"""The stages of a run."""
_MOST_RANKS_WITHOUT_GPUS = 4
# One more than a Slingshot card serves.
_LAUNCHES_AT_ONCE = 4
# A launcher that waits for the workers to end waits for ever.
_LAUNCH_SECONDS = 30

# One write a rank, so that the lines of different ranks cannot mix.
_REPORTER = """\
import json, os, sys
report = {
    "rank": int(os.environ["ENSEMBLE_RANK"]),
    "hosts": [os.uname().nodename, os.environ.get("SLURMD_NODENAME", "")],
    "cpus": sorted(os.sched_getaffinity(0)),
    "variables": {k: v for k, v in os.environ.items() if k.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))},
    "devices": {},
}
for path in filter(os.path.exists, json.loads(sys.argv[1])):
    try:
        os.close(os.open(path, os.O_RDWR | os.O_NONBLOCK))
        report["devices"][path] = 0
    except OSError as error:
        report["devices"][path] = error.errno
if sys.argv[2:]:
    sys.path.insert(0, os.environ["RP_SESSION_SANDBOX"] + "/ensemble.pyz")
    from ensemble.worker.probe import probe
    report["hardware"] = probe()
os.write(1, ("\\n" + json.dumps(report, separators=(",", ":")) + "\\n").encode())
"""

Stages = dict[str, list[Task]]


class TrialRun(NamedTuple):
    """A run of the doctor's tasks."""

    session: Session
    state: SessionState

    def tasks(self, stage: str) -> list[TaskState]:
        return [task for task in self.state.tasks.values() if task.stage.spec.name == stage]

    def hangs(self) -> bool:
        """Whether a launch across nodes has run out of time."""
        return any(task.cause and task.cause.kind == "timeout" for task in self.tasks(ACROSS))

    def failure(self, task: TaskState) -> list[str]:
        """Returns why the task has failed, and its last words."""
        if task.cause is None:
            return []
        is_late = task.cause.kind == "timeout"
        why = "the launcher did not come back, and was ended" if is_late else phrases.cause(task.cause)
        return [why, *outputs.own_output(task.stderr(str(self.session.shared)), 2)]

    def look(self, task: TaskState | None = None) -> str:
        """Returns the sentence that says where to read more."""
        return f"See `{phrases.command('inspect', self.session)}{f' {task.spec.name}' if task else ''}`."

    def remove(self) -> None:
        store.unlink(self.session)
        shutil.rmtree(self.session.directory, ignore_errors=True)


class _Silence(Progress):
    def say(self, line: str) -> None:
        """The findings say it."""


def interpreter_stages() -> Stages:
    return {
        COMMAND: [Task(name=COMMAND, executable="echo hello")],
        CALL: [Task(name=CALL, function=platform.python_version)],
    }


def probe_stages(node: Topology, nodes: int, device_files: Sequence[str], mpi_program: str | None) -> Stages:
    cores = len(node.usable_cores)
    each = min(cores, len(node.gpus) or _MOST_RANKS_WITHOUT_GPUS)
    python = quote(sys.executable)
    opened = [*device_files, devices.AMD_DRIVER] if device_files else []
    reporter = ["-I", "-S", "-c", Verbatim(_REPORTER), Verbatim(json.dumps(opened))]
    seconds = _LAUNCH_SECONDS + nodes // 10

    def on_all_nodes(ranks: int, timeout: int = seconds) -> dict[str, Any]:
        return {"ranks": ranks * nodes, "ranks_per_node": ranks, "timeout": timeout}

    stages = interpreter_stages()
    if nodes > 1:
        # They last long enough to meet.
        stages[ACROSS] = [
            Task(name=f"{ACROSS}{number}", executable="sleep 1", **on_all_nodes(1))
            for number in range(min(cores, _LAUNCHES_AT_ONCE))
        ]
    # The ranks fill the nodes, so that nearly every CPU id and every GPU is put to the test.
    rank: dict[str, Any] = {"cores_per_rank": cores // each, "gpus_per_rank": min(1, len(node.gpus))}
    # As for a call: `setup` may unload the module that this Python has its libraries from.
    rank["environment"] = {"LD_LIBRARY_PATH": path} if (path := os.environ.get("LD_LIBRARY_PATH")) else {}
    stages[SPREAD] = [Task(name=SPREAD, executable=python, arguments=reporter, **on_all_nodes(each), **rank)]
    # A single rank takes another way to its node: through the worker, not the launcher.
    stages[SINGLE] = [Task(name=SINGLE, executable=python, arguments=[*reporter, "hardware"], **rank)]
    if mpi_program:
        size = on_all_nodes(min(2, cores), 2 * seconds)
        stages[WORLD] = [Task(name=WORLD, executable=quote(mpi_program), mpi=True, **size)]
    return stages


def resolve(wanted: ResourceDescription) -> target.JobPlan:
    """Returns the job that the description asks for, or the one that this process is in. Raises `Refused`."""
    return target.resolve(_request(wanted, {COMMAND: [Task(executable=":")]}, Compiler()))


def run(wanted: ResourceDescription, stages: Stages) -> TrialRun:
    """Raises `Refused`, and `KeyboardInterrupt` once the run is canceled."""
    calls = Calls(Environments({}, paths.current_directory(), lambda _: ""))
    request = _request(wanted, stages, Compiler(complete=calls.complete))
    if (job_plan := target.resolve(request)).setting == "submitted":
        raise Refused("a run inside the job does not find that job, and would submit another")
    signals = Signals()
    with signals.caught(term=True):
        follower = Follower(submit(request.workflow, job_plan, calls.open), signals, progress=_Silence)
        ran = TrialRun(follower.session, follower.state)
        follower.follow(until=ran.hangs)
        if ran.state.ended is None:
            # Every further launch would wait as long, and leave the job no time for trials.
            signals.stop.set()
            follower.follow()
    if signals.interrupts:
        raise KeyboardInterrupt
    return ran


def _request(wanted: ResourceDescription, stages: Stages, compiler: Compiler) -> RunRequest:
    pipeline = Pipeline(
        name="doctor", stages=[Stage(name=name, tasks=tasks) for name, tasks in stages.items()]
    )
    return RunRequest(
        "doctor", Workflow([compiler.pipeline(pipeline)]), wanted, paths.current_directory(), "continue", ""
    )
