"""The doctor's job: a tiny real run, whose ranks say where they are."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from shlex import quote
from typing import Any

from ensemble import paths
from ensemble.batch.slurm_cluster import SlurmCluster
from ensemble.client.doctor import compare
from ensemble.client.doctor.checks import Doctor, run
from ensemble.client.follow import Follower, Signals
from ensemble.client.job import target
from ensemble.client.submit import submit
from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session
from ensemble.views import words
from ensemble.views.doctor import Finding
from ensemble.workflow.fields import Verbatim
from ensemble.workflow.objects import compile_objects
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.resource import ResourceDescription
from ensemble.workflow.task import Task
from resource_configs.topology import Topology

_MOST_RANKS_WITHOUT_GPUS = 4

# One write a rank, so that the lines of different ranks cannot mix.
_REPORTER = """\
import json, os, sys
report = {
    "rank": int(os.environ["ENSEMBLE_RANK"]),
    "hosts": [os.uname().nodename, os.environ.get("SLURMD_NODENAME", "")],
    "cpus": sorted(os.sched_getaffinity(0)),
    "variables": {k: v for k, v in os.environ.items() if k.endswith(("_VISIBLE_DEVICES", "_AFFINITY_MASK"))},
}
if sys.argv[1:]:
    sys.path.insert(0, os.environ["RP_SESSION_SANDBOX"] + "/ensemble.pyz")
    from ensemble.worker.probe import probe
    report["hardware"] = probe()
os.write(1, ("\\n" + json.dumps(report, separators=(",", ":")) + "\\n").encode())
"""

_WORLD = """\
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int size, one = 1, sum = 0;
    alarm(60); /* Ranks that cannot find each other may wait for ever. */
    MPI_Init(&argc, &argv);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("world of %d, sum %d\\n", size, sum);
    MPI_Finalize();
    return 0;
}
"""


class Probe:
    def __init__(self, doctor: Doctor) -> None:
        self._doctor = doctor
        self.measured: compare.Measured | None = None
        """A compute node's hardware, once a rank has reported it."""

    def findings(self) -> Iterator[Finding]:
        """Raises `Refused` for options that make no job, and `KeyboardInterrupt` once the job is canceled."""
        wanted, node, nodes = self._size()
        with contextlib.ExitStack() as stack:
            program, finding = self._build(stack)
            order = _order(wanted, _tasks(node, nodes, program))
            where = target.resolve(order)
            signals = Signals()
            with signals.caught(term=True):
                try:
                    session = submit(order.workflow, where)
                except Refused as error:
                    yield Finding("FAIL", "probe job", str(error), "Those are options of this command too.")
                    return
                follower = Follower(session, signals)
                follower.follow()
        if signals.interrupts:
            raise KeyboardInterrupt
        yield from self._judge(session, follower.state)
        if finding:
            yield finding

    def _size(self) -> tuple[ResourceDescription, Topology, int]:
        doctor, wanted = self._doctor, self._doctor.wanted
        changes: dict[str, int] = {}
        if not doctor.is_local:
            changes["nodes"] = wanted.nodes or 2
        if not doctor.is_local and doctor.machine.node is None:
            kinds = SlurmCluster().partition(wanted.queue or doctor.machine.batch.queue).kinds
            with_gpus = sum(number for kind, number in kinds.items() if kind.gpus)
            changes["nodes"] = wanted.nodes or min(2, with_gpus or kinds.total())
            # A job gets GPUs from Slurm only if it asks for some.
            changes |= {"gpus": 1} if with_gpus >= changes["nodes"] else {}
        wanted = wanted.model_copy(update=changes)
        nodes = target.resolve(_order(wanted, [Task(executable=":")])).nodes
        return (
            wanted,
            min(nodes.values(), key=lambda node: (len(node.gpus), len(node.usable_cores))),
            len(nodes),
        )

    def _build(self, stack: contextlib.ExitStack) -> tuple[Path | None, Finding | None]:
        """Here, since compute nodes may have no compiler; and beside the sessions, where they can read it."""
        doctor = self._doctor
        if doctor.compiler is None or doctor.machine.launch.method == "fork":
            why = "`fork` starts no MPI" if doctor.compiler else "there is no MPI compiler"
            return None, Finding(
                "warn", "MPI world", f"not tried, since {why}", "See --mpicc and --launch-method."
            )
        doctor.sessions.mkdir(parents=True, exist_ok=True)
        directory = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix=".doctor-", dir=doctor.sessions))
        )
        source, program = directory / "world.c", directory / "world"
        source.write_text(_WORLD)
        status, _, err = run(
            [doctor.compiler, str(source), "-o", str(program)], environment=doctor.environment
        )
        if status == 0:
            return program, None
        text = "\n".join([f"{doctor.compiler} cannot build an MPI program", *err.splitlines()[-3:]])
        return None, Finding(
            "FAIL", "MPI world", text, "Load the compiler's module, or name another with --mpicc."
        )

    def _judge(self, session: Session, state: SessionState) -> Iterator[Finding]:
        look = f"See `ensemble inspect {words.handle(session)}`."
        if state.cause:
            yield Finding("FAIL", "probe job", words.cause(state.cause), look)
            return
        yield Finding(
            "ok", "probe job", f"ran on {', '.join(state.nodes[:8])}{', ...' * (len(state.nodes) > 8)}"
        )
        comparison = compare.Comparison(session, state)
        self.measured = comparison.measured
        yield from comparison.findings()


def _tasks(node: Topology, nodes: int, program: Path | None) -> list[Task]:
    cores = len(node.usable_cores)
    each = min(cores, len(node.gpus) or _MOST_RANKS_WITHOUT_GPUS)
    python, reporter = quote(sys.executable), ["-I", "-S", "-c", Verbatim(_REPORTER)]
    # The ranks fill the nodes, so that nearly every CPU id and every GPU is put to the test.
    rank: dict[str, Any] = {"cores_per_rank": cores // each, "gpus_per_rank": min(1, len(node.gpus))}
    spread: dict[str, Any] = {"ranks": each * nodes, "ranks_per_node": each}
    tasks = [
        Task(name=compare.SPREAD, executable=python, arguments=reporter, **spread, **rank),
        # A single rank takes another way to its node: through the worker, not the launcher.
        Task(name=compare.SINGLE, executable=python, arguments=[*reporter, "hardware"], **rank),
    ]
    if program:
        few = min(2, cores)
        size: dict[str, Any] = {"ranks": few * nodes, "ranks_per_node": few}
        tasks.append(Task(name=compare.WORLD, executable=quote(str(program)), mpi=True, **size))
    return tasks


def _order(wanted: ResourceDescription, tasks: list[Task]) -> target.Order:
    pipeline = Pipeline(name="doctor")
    for task in tasks:
        stage = Stage(name=task.name)
        stage.add_tasks(task)
        pipeline.add_stages(stage)
    return target.Order(
        "doctor", compile_objects([pipeline]), wanted, paths.current_directory(), "continue", "--probe: "
    )
