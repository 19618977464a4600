"""Holds what the probe's ranks have reported against where the pilot placed them."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ensemble.client.doctor import devices
from ensemble.client.doctor.runs import SINGLE, SPREAD, WORLD, TrialRun
from ensemble.journal.task_state import TaskState
from ensemble.launching.nodes import GPU_VARIABLES, ProbedNode
from ensemble.model.states import DONE
from ensemble.text import count
from ensemble.views.doctor import Finding
from launch_methods.environment import DEFAULT_GPU_VARIABLE
from launch_methods.layout import Rank
from resource_configs.idlist import format_ids
from resource_configs.topology import Topology

MPI_WORLD = "MPI world"
ABOUT_GPUS = ("ranks", "GPUs", "GPU devices")
"""The subjects that fail when ranks do not get their GPUs."""
_EXAMPLES = 3
# These give each rank a set of GPUs of its own, numbered from 0, so equal numbers are no clash.
_RENUMBERING = ("jsrun", "jsrun_flags")

_GPU_TOPICS = ("gpus", "no gpus", "fewer gpus", "uneven gpus", "mps")


class Measured(NamedTuple):
    node: str
    seen: ProbedNode


class _Report(msgspec.Struct):
    rank: int
    hosts: list[str]
    cpus: list[int]
    variables: dict[str, str]
    devices: dict[str, int]
    """By path, the errno of opening each GPU's file."""
    hardware: Any = None


class _Landing(NamedTuple):
    task: str
    planned: Rank
    report: _Report

    def __str__(self) -> str:
        return "the single rank" if self.task == SINGLE else f"rank {self.planned.rank}"


class Comparison:
    def __init__(self, run: TrialRun, node: Topology) -> None:
        self._run, self._config = run, run.session.config()
        self._tiles = len(node.gpus) // len({gpu.device for gpu in node.gpus}) if node.gpus else 1
        self._reporters = [*run.tasks(SPREAD), *run.tasks(SINGLE)]
        self._landings: list[_Landing] = []
        for task in self._reporters:
            reports = {report.rank: report for report in self._reports(task)}
            ranks = task.layout.ranks() if task.layout else ()
            self._landings += [
                _Landing(task.spec.name, r, reports[r.rank]) for r in ranks if r.rank in reports
            ]
        reports_of_hardware = (each.report for each in self._landings if each.report.hardware)
        self.measured = next(
            (Measured(r.hosts[0], ProbedNode.of(r.hardware)) for r in reports_of_hardware), None
        )

    def findings(self) -> Iterator[Finding]:
        for task in self._reporters:
            reported = sum(landing.task == task.spec.name for landing in self._landings)
            if task.state != DONE or reported < task.spec.shape.ranks:
                text = f"{reported} of the {count(task.spec.shape.ranks, 'rank')} of {task.path} reported"
                about_gpus = (each.message for each in self._run.state.notices if each.topic in _GPU_TOPICS)
                lines = [text, *self._run.failure(task), *about_gpus]
                yield Finding("FAIL", "ranks", "\n".join(lines), self._run.look(task))
        if self._landings:
            yield from (self._hosts(), self._cpus(), *self._gpus(), *self._hardware())
        yield from map(self._world, self._run.tasks(WORLD))

    def _hosts(self) -> Finding:
        wrong = [
            f"{each} was planned on {each.planned.node}, and ran on {each.report.hosts[0]}"
            for each in self._landings
            if _short(each.planned.node) not in map(_short, each.report.hosts)
        ]
        remedy = "Remove launcher options that place ranks, or try another --launch-method."
        return self._verdict("hosts", wrong, "every rank ran on its planned host", remedy)

    def _cpus(self) -> Finding:
        astray = [each for each in self._landings if set(each.planned.slot.cpus) != set(each.report.cpus)]
        wrong = [
            f"{each} on {each.planned.node} was planned on CPUs {format_ids(each.planned.slot.cpus)}, "
            f"and may run on {format_ids(each.report.cpus)}"
            for each in astray
        ]
        # Where the launcher picks cores, the layout is what the ranks saw; what can be wrong is an overlap.
        owners: dict[tuple[str, int], _Landing] = {}
        for each in self._landings if not astray else ():
            others = {
                owners.setdefault((each.planned.node, cpu), each).planned.rank for cpu in each.report.cpus
            }
            if each.task == SPREAD and (others := others - {each.planned.rank}):
                wrong.append(f"{each} on {each.planned.node} shares CPUs with rank {min(others)}")
        remedy = "The job is not open to those CPUs, or something pins ranks again. Check `smt`, "
        remedy += (
            "node.reserved_cores and launch.options in the machine file, and that the nodes have taskset."
        )
        finding = self._verdict("CPUs", wrong, "every rank is pinned to its planned CPUs", remedy)
        if not (astray and self.measured):
            return finding
        real = {cpu for core in self.measured.seen.topology.cores for cpu in core.cpus}
        if absent := {cpu for each in astray for cpu in each.planned.slot.cpus} - real:
            source = (
                "Slurm's description of the node" if self._config.topology is None else "the machine file"
            )
            return finding._replace(
                text=f"{finding.text}\nThe planned CPUs {format_ids(absent)} do not exist: "
                f"{self.measured.node} has only {format_ids(real)}.",
                remedy=f"Correct {source}. Until then, such ranks run unpinned.",
            )
        return finding

    def _gpus(self) -> Iterator[Finding]:
        launch = self._config.launch
        if not (landings := [each for each in self._landings if each.planned.slot.gpus]):
            return
        vendor = self.measured.seen.vendor if self.measured else None
        variable = launch.gpu_variable or GPU_VARIABLES.get(vendor or "", DEFAULT_GPU_VARIABLE)
        apart = launch.gpu_numbering == "node" or launch.method not in _RENUMBERING
        wrong, owners = [], dict[tuple[str, str, str], _Landing]()
        for each in landings:
            value, planned = each.report.variables.get(variable), each.planned.slot.gpus
            has = f"has {variable}={value}" if value is not None else f"has no {variable}"
            if len(list(filter(None, (value or "").split(",")))) != len(planned) or (
                launch.gpu_numbering == "node" and value != ",".join(map(str, planned))
            ):
                wrong.append(
                    f"{each} on {each.planned.node} was planned on GPU {format_ids(planned)}, and {has}"
                )
            elif (
                apart and (first := owners.setdefault((each.task, each.planned.node, has), each)) is not each
            ):
                wrong.append(f"{each} on {each.planned.node} {has}, as {first} does")
        good = f"every rank has {'its own' if apart else 'one'} GPU in {variable}"
        remedy = "Check gpus.variable, gpus.numbering and batch.gpu_option in the machine file."
        yield self._verdict("GPUs", wrong, good, remedy)
        yield self._devices(landings, variable)

    def _devices(self, landings: Sequence[_Landing], variable: str) -> Finding:
        subject = "GPU devices"
        if not (seeing := [each for each in landings if each.report.devices.keys() - {devices.AMD_DRIVER}]):
            text = f"{landings[0].planned.node} shows no GPU's device file, so only the variable could be checked"
            return Finding("warn", subject, text, "Run nvidia-smi, rocm-smi or xpu-smi in a job.")
        wrong, owners = [], dict[tuple[str, str, str | None], _Landing]()
        for each in seeing:
            value, errors = each.report.variables.get(variable, ""), each.report.devices
            device = devices.device(value, errors, self._tiles)
            if fault := devices.fault(value, errors, self._tiles):
                wrong.append(f"{each} on {each.planned.node} has {variable}={value}, and {fault}")
            elif (first := owners.setdefault((each.task, each.planned.node, device), each)) is not each:
                wrong.append(f"{each} on {each.planned.node} opens {device}, as {first} does")
        good = "every rank may open a device of its own"
        remedy = "Check gpus.numbering, batch.gpu_option and the launch options in the machine file."
        if not wrong and not any(0 in each.report.devices.values() for each in seeing):
            return Finding(
                "warn", subject, f"{good}, but no driver answers", "Run nvidia-smi or its like in a job."
            )
        return self._verdict(subject, wrong, good, remedy)

    def _hardware(self) -> Iterator[Finding]:
        """Ranks can be pinned as planned and still sit badly, if the file is wrong about what the CPUs are."""
        if self.measured is None or (described := self._config.topology) is None:
            return
        name, real = self.measured.node, self.measured.seen.topology
        core_of = {cpu: core for core in real.cores for cpu in core.cpus}
        cores = [core for core in described.usable_cores if all(cpu in core_of for cpu in core.cpus)]
        wrong = [
            f"the file gives core {core.index} the CPUs {format_ids(core.cpus)}, which are on different cores"
            for core in cores
            if len({core_of[cpu].index for cpu in core.cpus}) > 1
        ][:1]
        if len({core_of[core.cpus[0]].index for core in cores}) < len(cores):
            wrong.append("CPUs that the file gives to different cores are threads of one core")
        domains = {(core.numa, core_of[core.cpus[0]].numa) for core in cores}
        if len(domains) > len({numa for numa, _ in domains}):
            wrong.append("cores that the file puts in one NUMA domain are in different ones")
        if len(cores) < len(described.usable_cores):
            wrong.append(
                f"the file has {count(len(described.cores), 'core')}, and the node {len(real.cores)}"
            )
        if wrong:
            remedy = "Correct `node` in the machine file; --probe --write FILE writes what was measured."
            yield Finding("FAIL", "hardware", "\n".join([f"{name} is not as described:", *wrong]), remedy)
        else:
            yield Finding("ok", "hardware", f"the cores and NUMA domains of {name} are as described")

    def _world(self, task: TaskState) -> Finding:
        ranks = task.spec.shape.ranks
        worlds = re.findall(r"world of (\d+), sum (\d+)", self._output(task))
        if task.state == DONE and worlds == [(str(ranks), str(ranks))] * ranks:
            if ranks == 1:
                return Finding("warn", MPI_WORLD, "one core holds only one rank", "Probe a larger machine.")
            return Finding("ok", MPI_WORLD, f"{ranks} ranks found each other, and their allreduce is right")
        if self._config.launch.method == "srun":
            remedy = "Set --mpi (launch.mpi in a machine file): pmix for Open MPI, pmi2 for MPICH."
        else:
            remedy = "Use the launcher of the MPI that --mpicc builds for; see --launcher-command."
        if task.state == DONE and worlds and {size for size, _ in worlds} == {"1"}:
            text = f"each of the {ranks} ranks was rank 0 of 1, and reported no error"
            return Finding("FAIL", MPI_WORLD, text, remedy)
        text = "\n".join([f"no world of {count(ranks, 'rank')} formed", *self._run.failure(task)])
        return Finding("FAIL", MPI_WORLD, text, f"{remedy} {self._run.look(task)}")

    def _verdict(self, subject: str, wrong: Sequence[str], good: str, remedy: str) -> Finding:
        if not wrong:
            return Finding("ok", subject, f"{good} ({count(len(self._landings), 'rank')})")
        lines = [
            f"{len(wrong)} of {count(len(self._landings), 'rank')} did not land as planned:",
            *wrong[:_EXAMPLES],
        ]
        return Finding("FAIL", subject, "\n".join(lines + ["..."] * (len(wrong) > _EXAMPLES)), remedy)

    def _output(self, task: TaskState) -> str:
        try:
            return Path(task.stdout(str(self._run.session.shared))).read_text(errors="replace")
        except OSError:
            return ""

    def _reports(self, task: TaskState) -> list[_Report]:
        reports = []
        # A launcher may put a label before each line, and a site's prolog may add lines.
        for line in re.findall(r'\{"rank".*\}', self._output(task)):
            with contextlib.suppress(msgspec.DecodeError):
                reports.append(msgspec.json.decode(line, type=_Report))
        return reports


def _short(host: str) -> str:
    return host.partition(".")[0]
