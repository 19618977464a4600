"""Builds tasks and starts them as the pilot does: write the files, run the command line."""

import os
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict

from ensemble.worker.direct import Direct
from ensemble.worker.outcomes import without_replacement
from launch_methods import direct, environment, lone_rank, report
from launch_methods.base import LaunchRequest, Settings, Site
from launch_methods.launch import render_launch
from launch_methods.layout import Layout, Slot
from launch_methods.rank_variables import NAMES
from launch_methods.recipe import Program, Recipe
from launch_methods.shell import join
from resource_configs.topology import Core, Topology, regular_cores, spread_gpus

REAL_CPUS = sorted(os.sched_getaffinity(0))
HERE = os.uname().nodename.split(".")[0]


def node(cores=8, threads=2, gpus=4, reserved=()):
    """Two sockets. The default is a node of the Slurm test bed."""
    all_cores = regular_cores(2, cores // 2, threads)
    return Topology(all_cores, spread_gpus(gpus, all_cores), reserved)


def real_node():
    return Topology(tuple(Core(index, (cpu,)) for index, cpu in enumerate(REAL_CPUS)))


def layout(**counts):
    """`layout(node1=3, node2=1)`: on each node, rank i has core i and GPU i of `node()`."""
    return Layout.from_nodes(
        (name, tuple(Slot((2 * i, 2 * i + 1), (i,)) for i in range(count))) for name, count in counts.items()
    )


def on(name, *slots):
    return Layout.from_nodes([(name, slots)])


def recipe(executable, *arguments, **fields):
    return Recipe((Program(executable, arguments),), **fields)


def site(directory, nodes, method="fork", batch_system="local", **settings):
    for name in ("shared", "origin"):
        (directory / name).mkdir(exist_ok=True)
    settings = Settings(method, **{"pin": False, **settings})
    return Site(settings, nodes, str(directory / "shared"), str(directory / "origin"), batch_system)


def write(files):
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    report: list[report.Entry]

    @property
    def lines(self):
        """Sorted, since ranks print in any order."""
        return sorted(self.stdout.splitlines())

    @property
    def failures(self):
        return [entry for entry in self.report if entry.kind in report.STEPS]

    def remarks(self, kind):
        return [entry for entry in self.report if entry.kind == kind]


class Task:
    """One task with its files written."""

    def __init__(self, method, site, recipe, layout, uid="task.0", **variables):
        self.sandbox = Path(site.shared) / uid
        self.request = LaunchRequest(
            uid, str(self.sandbox), recipe, layout, {"ENSEMBLE_TASK": "p/s/t", **variables}
        )
        self.launch = render_launch(method, self.request, site)
        write(self.launch.files)

    def file(self, suffix):
        return Path(self.request.file(suffix))

    @property
    def line(self):
        """Shell text that runs the task and keeps what `outcome` reads."""
        out, err, status = (join([str(self.file(suffix))]) for suffix in ("out", "err", "status"))
        # Opened for appending, as a worker opens them.
        return f"{{ : >{out} 2>{err}; {join(self.launch.argv)} </dev/null >>{out} 2>>{err}; echo $? >{status}; }}"

    def outcome(self):
        report_file = Path(self.request.report)
        reported = report_file.read_text() if report_file.exists() else ""
        output = (self.file(suffix).read_text() for suffix in ("out", "err"))
        return Outcome(int(self.file("status").read_text()), *output, report.parse(reported))


def run_lone_rank(site, recipe, slot, **variables):
    """Runs the script of a task of one rank, with the variables that a worker would give it."""
    sandbox = Path(site.shared, "task.0")
    sandbox.mkdir(exist_ok=True)
    out, err, report_file, file = (sandbox / f"task.0.{end}" for end in ("out", "err", "report", "rank.sh"))
    report_file.write_text("")
    script = lone_rank.script(recipe, site, str(report_file))
    common = environment.variables(shared=site.shared, node=HERE, rank="0", local_rank="0", ranks="1")
    setup = {"origin": site.origin, "shared": site.shared, "node": HERE, "local_scratch": "", "names": NAMES}
    worker = Direct(setup | {"variables": common, "reset": lone_rank.RESET}, os.environ | variables)
    order = {"id": 1, "uid": "task.0", "path": "p/s/t", "name": "t", "attempt": 1, "environment": {}}
    order |= {"sandbox": str(sandbox), "workdir": "", "script": script[:3]}
    place = asdict(direct.place(recipe, site, HERE, slot))
    own = worker.variables(order, place, pinned=False)
    file.write_text(worker.script(order, place, own, [], pinned=False))
    given = worker.environment(place, own) | {"ENSEMBLE_MARK": "1"}
    with out.open("w") as stdout, err.open("w") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        status = subprocess.call(["/bin/bash", file], cwd=sandbox, env=given, timeout=60, **streams)
    reported, detail = without_replacement(report_file.read_text())
    if status and detail is not None:
        reported += f"command\t0\t{HERE}\t{status}\t{detail}\n"
    return Outcome(status, out.read_text(), err.read_text(), report.parse(reported))


def run_here(script, **variables):
    """Runs shell text, and ends whatever it leaves in its process group, as a worker does."""
    with subprocess.Popen(
        ["/bin/bash", "-c", script], env=os.environ | variables, start_new_session=True
    ) as shell:
        try:
            assert shell.wait(timeout=60) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
