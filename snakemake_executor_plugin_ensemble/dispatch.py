"""Submits Snakemake's jobs as tasks, and tells its scheduler how each has ended."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, Future
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake.exceptions import RuleException
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.settings import SharedFSUsage

from ensemble import paths
from ensemble.client.credentials import HIDDEN, Censor
from ensemble.exceptions import CallFailed, InputError, Refused
from ensemble.session.tail import last_lines
from ensemble.text import printable, shorten
from ensemble.workflow.fields import Verbatim
from ensemble.workflow.task import Task
from launch_methods.base import BASH
from snakemake_executor_plugin_ensemble import (
    allocation,
    demand,
    description,
    latency,
    mpi,
    rules,
    script,
    survey,
)
from snakemake_executor_plugin_ensemble.allocation import Allocation, Request, reworded
from snakemake_executor_plugin_ensemble.demand import Demand
from snakemake_executor_plugin_ensemble.rules import Job
from snakemake_executor_plugin_ensemble.settings import ExecutorSettings
from snakemake_executor_plugin_ensemble.survey import Work

if TYPE_CHECKING:
    from snakemake_executor_plugin_ensemble.executor import Executor

_LOG_LINES = 20
_SHORTEST_SECRET = 4
"""A shorter value, such as `1`, is a setting, and to hide it would garble messages."""
_HIGHEST_PRIORITY = 10**9
_GO_ON = (
    "Run Snakemake again to go on; --ensemble-max-allocations lets one run use several batch jobs in turn."
)


class Dispatcher:
    """Stands between Snakemake's scheduler and the allocation. Futures call back on a thread of their own."""

    def __init__(self, executor: "Executor") -> None:
        """Refuses what cannot run, before any job has. It submits nothing."""
        self._executor, self._workflow, self._logger = executor, executor.workflow, executor.logger
        self._allocations: list[Allocation] = []
        """The last one takes new tasks."""
        self._refusals: dict[Demand, str] = {}
        self._open: set[Future[Task]] = set()
        self._warned: set[str] = set()
        self._is_closed = self._is_stopping = False
        self._term_handler: Any = None
        variables = executor.envvars()
        os.environ.update(variables)  # Those of storage plug-ins may have been given as options.
        self._secrets = [value for value in variables.values() if len(value) >= _SHORTEST_SECRET]
        self._censor = Censor(self._secrets)
        try:
            self._check_settings()
            keywords = description.keywords_of(executor.executor_settings or ExecutorSettings())
            self._request = Request(keywords, self._workflow.nodes, self._secrets)
            is_lenient = self._workflow.execution_settings.keep_going
            if work := survey.work_of(executor.dag, is_lenient):
                self._allocate(work, is_lenient)
        except InputError as error:
            raise WorkflowError(self._without_secrets(reworded(error))) from None

    def submit(self, job: Job) -> None:
        info, scripts = SubmittedJobInfo(job), list[Path]()
        self._take_over_sigterm()
        try:
            text = rules.shell_text(job)
            needs = demand.of(job, text)
            target = self._allocation_for(job, needs)
            log = self._folder / f"{shorten(job.name, 100)}.{job.jobid}.{job.attempt}.log"
            fields = self._fields(job, needs, text, log, scripts)
        except BrokenExecutor as error:
            self._fail(info, f"It was not started: {_why_ended(error)}. {_GO_ON}")
            return
        except (InputError, RuleException, WorkflowError, OSError) as error:
            self._fail(info, f"It was not started: {reworded(error)}")
            return
        try:
            future = target.submit(needs, **fields)
        except BrokenExecutor as error:
            self._fail(info, f"It was not started: {_why_ended(error)}. {_GO_ON}")
            return
        except (
            InputError
        ) as error:  # The batch system has refused the job, which no other rule would get either.
            raise WorkflowError(self._without_secrets(reworded(error))) from None
        self._executor.report_job_submission(info)
        self._open.add(future)
        future.add_done_callback(partial(self._on_end, info, log, scripts))
        if self._is_stopping:
            future.cancel()

    def close(self, by_user: bool = False) -> None:
        """Cancels any tasks that are left, and gives the batch jobs back."""
        self._is_closed = True
        error = KeyboardInterrupt if by_user else WorkflowError if self._open else None
        with contextlib.ExitStack() as stack:
            for each in self._allocations:
                stack.callback(each.close, error)
        if self._term_handler is not None:
            signal.signal(signal.SIGTERM, self._term_handler)

    def _check_settings(self) -> None:
        if self._workflow.remote_execution_settings.immediate_submit:
            raise Refused(
                "--immediate-submit: Snakemake has to stay, to hand the batch job its work. Leave it out."
            )
        needed = {SharedFSUsage.SOURCES, SharedFSUsage.SOFTWARE_DEPLOYMENT, SharedFSUsage.PERSISTENCE}
        if not needed <= set(self._workflow.storage_settings.shared_fs_usage):
            raise Refused(
                "--shared-fs-usage: Ensemble needs a file system that the nodes share. Add sources, "
                "software-deployment and persistence, or leave the option out."
            )

    def _allocate(self, work: Sequence[Work], is_lenient: bool) -> Allocation:
        new = allocation.sized_for(self._request, work, is_lenient)
        self._allocations.append(new)
        for each in work:
            self._warn_about(each, new)
        return new

    def _allocation_for(self, job: Job, needs: Demand) -> Allocation:
        """Returns the allocation that holds the job. A larger one takes over for a job that could not be foreseen."""
        title, current = rules.title(job), next(reversed(self._allocations), None)
        if current and (problem := current.problem(needs)) is None:
            return current
        if (
            current and "max_node_hours" in self._request.keywords
        ):  # Another session would have the whole budget again.
            raise Refused(f"{title}: {reworded(problem)}")
        own = Work(title, needs)
        if needs not in self._refusals:
            try:
                allocation.sized_for(self._request, [own], is_lenient=False).close(None)
            except Refused as error:
                self._refusals[needs] = str(error).removeprefix(f"{title}: ")
        if needs in self._refusals:
            raise Refused(f"{title}: {self._refusals[needs]}")
        new = self._allocate([own, *survey.work_of(self._executor.dag, is_lenient=True)], is_lenient=True)
        if current:
            self._logger.info(
                f"The batch job cannot hold {title}, so another takes over when its tasks have ended."
            )
            current.retire()
        return new

    def _warn_about(self, work: Work, target: Allocation) -> None:
        needs, minutes = work.demand, target.plan.config.job.minutes
        warnings = {}
        if target.is_local and needs.place.queue:
            warnings["local"] = (
                f"{work.title} names a Slurm partition, but the run is on this computer. For a batch job, give "
                "--ensemble-resource generic.slurm and --ensemble-walltime."
            )
        if minutes and needs.minutes > minutes and not target.plan.pools:
            warnings["runtime"] = (
                f"{work.title} has a runtime of {needs.minutes} min, but the batch job ends after {minutes}."
            )
        launch = target.plan.config.launch
        is_a_guess = (
            target.plan.config.resource == "generic.slurm" and launch.method == "srun" and not launch.mpi
        )
        if is_a_guess and any(not name.endswith("srun") for name in needs.launchers):
            warnings["mpi"] = (
                f"{work.title} names another launcher, but srun starts its ranks. If "
                "each then takes itself for rank 0 of 1, give --ensemble-mpi: pmix for Open MPI, pmi2 for MPICH."
            )
        for name in () if target.is_local else needs.unused:
            warnings[name] = (
                f"Of the resource `{name}` in {work.title}, Ensemble uses at most the number of GPUs. Options for the "
                "whole batch job go under `batch_options` in the file of --ensemble-config."
            )
        for kind in sorted(warnings.keys() - self._warned):
            self._warned.add(kind)
            self._logger.warning(warnings[kind])

    @cached_property
    def _folder(self) -> Path:
        """Returns the private folder for this run's logs. A log can show a credential, so it is not in the session."""
        (parent := paths.absolute(".snakemake/ensemble")).mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))

    def _fields(self, job: Job, needs: Demand, text: str, log: Path, scripts: list[Path]) -> dict[str, Any]:
        """Prepares a job, and returns its task's fields but for its shape. It adds what it writes to `scripts`."""
        if rules.is_plain(job, text):
            script.prepare(job)
            command = script.plain(job, needs, text)
        else:
            command = script.spawned(job, needs, self._executor.format_job_exec(job))
        if needs.is_mpi:
            command = mpi.as_driver(command, needs.launchers, self._folder / "launchers")
        argv = [BASH, "-c", command]
        is_secret = (
            any(each in command or each in text for each in self._secrets)
            or self._censor.text(command) != command
        )
        if is_secret or len(os.fsencode(command)) >= script.LONGEST_ARGUMENT:
            scripts.append(path := log.with_suffix(".sh"))
            path.write_bytes(os.fsencode(command))
            argv = [BASH, str(path)]
        wildcards = (
            () if job.is_group() else (f"{name}={value}" for name, value in job.wildcards_dict.items())
        )
        alone = {"executable": BASH, "arguments": list(map(Verbatim, argv[1:])), "sandbox": False}
        return {
            "name": shorten(printable(",".join([job.name, *wildcards])).replace("/", "_"), 200),
            "workdir": str(paths.current_directory()),
            "stdout": str(log),
            "stderr": str(log),
            "priority": int(max(-_HIGHEST_PRIORITY, min(job.priority, _HIGHEST_PRIORITY))),
            **(mpi.task_fields(argv) if needs.is_mpi else alone),
        }

    def _on_end(self, info: Any, log: Path, scripts: Iterable[Path], future: "Future[Task]") -> None:
        self._open.discard(future)
        try:
            for path in scripts:
                path.unlink(missing_ok=True)
            if not self._is_closed:
                self._report(info, log, future)
        except Exception as error:  # Or the scheduler would wait for this job forever.
            self._workflow.scheduler.executor_error_callback(error)

    def _report(self, info: Any, log: Path, future: "Future[Task]") -> None:
        if future.cancelled():
            self._workflow.scheduler.error_callback(info.job)
            return
        jobs = rules.members(info.job)
        latency.await_here([file for job in jobs for file in job.products()])
        if (error := future.exception()) is None:
            self._executor.report_job_success(info)
            return
        lines = [
            reworded(error),
            *([_GO_ON] if isinstance(error, CallFailed) and error.kind == "walltime" else []),
        ]
        latency.await_here([log])
        are_shown = self._workflow.output_settings.show_failed_logs
        for path in (os.path.relpath(log), *(file for job in jobs for file in job.log if not are_shown)):
            if tail := last_lines(path, _LOG_LINES):
                lines += [f"The end of {path}:", *(f"  | {self._censor.text(line)}" for line in tail)]
        self._fail(info, "\n".join(lines))

    def _fail(self, info: Any, message: str) -> None:
        message = self._without_secrets(message)
        if info.job.is_group():  # Snakemake drops a group's message.
            self._logger.error(f"Error in {rules.title(info.job)}: {message}")
        self._executor.report_job_error(info, msg=message)

    def _without_secrets(self, message: str) -> str:
        """Hides only the known values. The censor would take the cause after `second_pass:` for a password."""
        for value in sorted(self._secrets, key=len, reverse=True):
            message = message.replace(value, HIDDEN)
        return message

    def _take_over_sigterm(self) -> None:
        """Adds to Snakemake's handler, which is set only after the executor has been made."""
        if self._term_handler is None and threading.current_thread() is threading.main_thread():
            self._term_handler = signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, number: int, frame: object) -> None:
        """Lets only the jobs finish that have started; to Snakemake, those in the queue are running too."""
        if self._is_stopping:
            raise SystemExit(128 + number)
        self._is_stopping = True

        def stop() -> None:
            if callable(self._term_handler):
                self._term_handler(number, frame)
            for future in list(self._open):
                future.cancel()

        threading.Thread(
            target=stop, daemon=True
        ).start()  # The interrupted code may hold the locks for that.


def _why_ended(error: BrokenExecutor) -> str:
    return str(error).partition(": ")[2].removesuffix(". Make a new one.")
