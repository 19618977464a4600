"""What the doctor does on the nodes: a run of its tasks, and further runs that try changes to the machine file."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ensemble import paths
from ensemble.batch.registry import SYSTEMS
from ensemble.batch.slurm import Slurm
from ensemble.client.doctor import compare, devices, mends, runs, starts
from ensemble.client.doctor.candidates import Candidates
from ensemble.client.doctor.mends import Change
from ensemble.client.doctor.runs import TrialRun
from ensemble.client.job import target
from ensemble.exceptions import Refused
from ensemble.journal.disk import DISK
from ensemble.launching.nodes import GPU_VARIABLES, ProbedNode
from ensemble.text import count, shorten
from ensemble.views import phrases
from ensemble.views.doctor import Finding
from ensemble.worker.probe import probe
from ensemble.workflow.resource import ResourceDescription
from launch_methods.environment import DEFAULT_GPU_VARIABLE

JOB = "probe job"
PLAN_FILE, RESULT_FILE = "plan.json", "result.json"
# A trial may take a launch's whole time-out, and the last run still has to follow it.
_SPARE_SECONDS = 75
_TRIED = "The machine file below fixes this: the tasks ran with it."


class NodeSize(NamedTuple):
    cores: int
    gpus: int


def least_on_a_node(job_plan: target.JobPlan) -> NodeSize:
    """Returns what each of the job's nodes has at least."""
    nodes = job_plan.nodes.values()
    return NodeSize(min(len(node.usable_cores) for node in nodes), min(len(node.gpus) for node in nodes))


class TrialPlan(msgspec.Struct):
    """What the doctor sends into its job."""

    wanted: dict[str, Any]
    changes: list[Change]
    """Those that the job's header has needed."""
    planned: NodeSize
    """What a run counts on, before its job starts, for each node."""
    mpi_program: str | None


class TrialResult(msgspec.Struct):
    findings: list[Finding]
    measured: compare.Measured | None = None
    is_final: bool = True


class _Outcome(NamedTuple):
    run: TrialRun | None
    findings: list[Finding]
    measured: compare.Measured | None = None

    def failed(self, subjects: Sequence[str]) -> list[Finding]:
        return [each for each in self.findings if each.verdict == "FAIL" and each.subject in subjects]


class _Trouble(NamedTuple):
    """A kind of trouble that a machine file may mend."""

    subjects: tuple[str, ...]
    stages: tuple[str, ...]
    """Those that show whether it is there."""
    candidates: Callable[[Candidates], list[Change]]
    suspects: Callable[[Candidates, str], list[Change]] = lambda *_: []


# Each can hide, or cause, those after it.
_TROUBLES = (
    _Trouble((starts.LAUNCH,), (runs.ACROSS,), Candidates.launch, Candidates.launch_suspects),
    _Trouble((starts.ON_NODES,), (), Candidates.interpreter),
    _Trouble(compare.ABOUT_GPUS, (runs.SPREAD, runs.SINGLE), Candidates.gpus),
    _Trouble((compare.MPI_WORLD,), (runs.WORLD,), lambda candidates: candidates.mpi(Slurm().mpi_plugins())),
)


def main(directory: Path) -> None:
    """Runs in the doctor's job. It leaves what it has found so far after each run, as the job may end early."""
    plan = msgspec.json.decode((directory / PLAN_FILE).read_bytes(), type=TrialPlan)
    for result in results(plan, directory):
        DISK.write_whole(directory / RESULT_FILE, msgspec.json.encode(result))


def results(plan: TrialPlan, directory: Path) -> Iterator[TrialResult]:
    """Yields all that is known after each run of all tasks. `directory` takes the machine files that are tried."""
    try:
        trials = _Trials(plan, directory)
    except Refused as error:
        yield TrialResult(
            [Finding("FAIL", JOB, f"in the job: {error}", "Check the machine file against that.")]
        )
    else:
        yield from trials.results()


class _Trials:
    def __init__(self, plan: TrialPlan, directory: Path) -> None:
        self._plan, self._directory, self._changes = plan, directory, list(plan.changes)
        self._wanted = ResourceDescription.model_validate(plan.wanted)
        self._machine = machine = target.machine_of(self._wanted, paths.current_directory(), "")
        job_plan = runs.resolve(self._mended([]))
        self._nodes, self._granted = job_plan.nodes, least_on_a_node(job_plan)
        self._node = min(job_plan.nodes.values(), key=lambda node: (len(node.gpus), len(node.usable_cores)))
        system = SYSTEMS[machine.batch.system]
        is_in_a_job = job_plan.setting == "attached"
        self._deadline = system.allocation(machine.batch.launch_node).deadline if is_in_a_job else None
        self._is_out_of_time = False
        vendor = ProbedNode.of(probe()).vendor or ""
        variable = machine.gpus.variable or GPU_VARIABLES.get(vendor, DEFAULT_GPU_VARIABLE)
        self._device_files = devices.files(variable, system.name == "slurm") if self._node.gpus else []
        gpus = len({gpu.device for gpu in self._node.gpus})
        self._candidates = Candidates(machine, gpus, sees_devices=bool(self._device_files))

    def results(self) -> Iterator[TrialResult]:
        outcome, mended = self._run([]), list[Finding]()
        for trouble in _TROUBLES:
            if not (failed := outcome.failed(trouble.subjects)):
                continue
            yield self._result(outcome, mended, is_final=False)
            if changes := self._search(trouble, outcome):
                self._changes += changes
                mended += [
                    each._replace(remedy=f"{_TRIED} Otherwise: {each.remedy}", mend=mends.merged(changes))
                    for each in failed
                ]
                outcome = self._run([])
            elif starts.LAUNCH in trouble.subjects:
                break  # No other trial could succeed.
        yield self._result(outcome, mended, is_final=True)

    def _result(self, outcome: _Outcome, mended: list[Finding], is_final: bool) -> TrialResult:
        """A trouble that has been mended is still the machine's, and stands in place of its later `ok`."""
        subjects = {finding.subject for finding in mended}
        later = [each for each in outcome.findings if each.subject not in subjects or each.verdict == "FAIL"]
        if self._is_out_of_time:
            text = "the job was too short for all changes to the machine file to be tried"
            later.append(Finding("warn", "trials", text, "Give a longer --walltime."))
        return TrialResult([*later[:1], *self._shortfalls(), *mended, *later[1:]], outcome.measured, is_final)

    def _shortfalls(self) -> Iterator[Finding]:
        """Yields what the job lacks. The doctor's tasks are cut to fit the job, so they would pass without it."""
        granted, planned = self._granted, self._plan.planned
        if granted.cores < planned.cores:
            text = (
                f"the job has {count(granted.cores, 'core')} on a node, where it should have {planned.cores}"
            )
            remedy = "Ask for a node's CPUs with --batch-option, or check batch.replace_options in the machine file. "
            remedy += "If the site keeps cores back, describe the `node` there, with its reserved_cores."
            yield Finding("FAIL", "job's cores", text, remedy)
        if granted.gpus < planned.gpus:
            text = f"the job has {count(granted.gpus, 'GPU')} on a node, where it should have {planned.gpus}"
            remedy = "Check batch.gpu_option and batch.replace_options in the machine file."
            yield Finding("FAIL", "job's GPUs", text, remedy)

    def _search(self, trouble: _Trouble, outcome: _Outcome) -> list[Change]:
        def attempt(changes: Sequence[Change]) -> str | None:
            if self._deadline and time.time() > self._deadline - _SPARE_SECONDS:
                self._is_out_of_time = True
                return ""
            trial = self._run(changes, trouble.stages)
            if trial.run is None:
                return ""
            said = starts.launchers_words(trial.run)
            trial.run.remove()
            # A run that did not get as far as the trouble has not mended it.
            is_judged = any(finding.subject in trouble.subjects for finding in trial.findings)
            return None if is_judged and not trial.failed(trouble.subjects) else said

        def suspects(said: str) -> list[Change]:
            return trouble.suspects(self._candidates, said)

        said = starts.launchers_words(outcome.run) if outcome.run else ""
        return mends.needed(
            mends.search(said, suspects, trouble.candidates(self._candidates), attempt), attempt
        )

    def _mended(self, changes: Sequence[Change]) -> ResourceDescription:
        return mends.applied(
            self._wanted, self._machine.reference, [*self._changes, *changes], self._directory
        )

    def _run(self, changes: Sequence[Change], only: Sequence[str] | None = None) -> _Outcome:
        """Runs the stages of `only`, or else all. Those for the interpreter are quick, and always run."""
        stages = runs.probe_stages(self._node, len(self._nodes), self._device_files, self._plan.mpi_program)
        if only is not None:
            stages = {
                name: tasks for name, tasks in stages.items() if name in (runs.COMMAND, runs.CALL, *only)
            }
        try:
            run = runs.run(self._mended(changes), stages)
        except Refused as error:
            return _Outcome(None, [Finding("FAIL", JOB, f"in the job: {error}", "Check the machine file.")])
        return self._judge(run)

    def _judge(self, run: TrialRun) -> _Outcome:
        state = run.state
        ran = Finding("ok", JOB, f"ran on {shorten(', '.join(self._nodes), 100)}")
        if state.started and (absent := starts.workers(run, self._nodes)):
            return _Outcome(run, [ran, absent])
        if run.hangs():
            return _Outcome(run, [ran, starts.interpreter(run), starts.across(run)])
        if state.cause:
            return _Outcome(run, [Finding("FAIL", JOB, phrases.cause(state.cause), run.look())])
        findings = [ran, starts.interpreter(run)]
        findings += [] if self._machine.batch.system == "local" else [starts.across(run)]
        comparison = compare.Comparison(run, self._node)
        return _Outcome(run, [*findings, *comparison.findings()], comparison.measured)
