"""The doctor's job: its header, its submission, and the wait for what it finds on the nodes."""

import contextlib
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ensemble import paths
from ensemble.batch.base import BatchError, JobRefused, JobStatus
from ensemble.batch.registry import SYSTEMS
from ensemble.batch.slurm_cluster import SlurmCluster
from ensemble.client.doctor import compare, header, mends, runs, starts, trials
from ensemble.client.doctor.checks import Doctor, run
from ensemble.client.doctor.mends import Change
from ensemble.client.doctor.trials import JOB, TrialPlan, TrialResult
from ensemble.client.follow import Signals
from ensemble.client.job.target import JobPlan
from ensemble.exceptions import Refused
from ensemble.journal.jobs import Job, job_directory
from ensemble.journal.state import SessionState
from ensemble.model.job import JobHandle, JobRequest
from ensemble.session import liveness, submission
from ensemble.session.directory import JobFiles, Session
from ensemble.session.tail import last_lines
from ensemble.views import phrases
from ensemble.views.doctor import Finding
from ensemble.views.progress import Progress
from ensemble.workflow.resource import ResourceDescription

# The client's search path is where the job finds Ensemble and its libraries.
_IN_THE_JOB = (
    "import pathlib, sys; sys.path[:] = sys.argv[2:]; "
    "from ensemble.client.doctor import trials; trials.main(pathlib.Path(sys.argv[1]))"
)
_PAUSE_SECONDS = 0.2
_PAUSES_AT_THE_END = (0.2, 0.5, 1, 2, 4, 8)
# A job may show such a reason in passing, as while Slurm tries one of its several partitions.
_NEVER_STARTS_AFTER_SECONDS = 5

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


class _NeverStarts(Exception):
    """The job has been canceled, since it may never start. The message is the reason, and what to do."""


class ProbeJob:
    def __init__(self, doctor: Doctor) -> None:
        self._doctor, self._system = doctor, SYSTEMS[doctor.machine.batch.system]
        self._changes: list[Change] = []
        self.measured: compare.Measured | None = None
        """A compute node's hardware, once a rank has reported it."""

    def dry_run(self) -> Iterator[Finding]:
        """Yields whether the site would take the job's header, where it can say so without a job."""
        if not self._system.has_dry_run:
            return
        with tempfile.TemporaryDirectory(prefix="ensemble-doctor-") as name:
            directory, log = Path(name), self._doctor.sessions / "pilot.log"

            def attempt(changes: Sequence[Change]) -> str | None:
                try:
                    answer = self._system.dry_run(self._request(changes, directory), log)
                except Refused as error:
                    return str(error)
                return None if answer.verdict == "taken" else answer.words

            try:
                if self._target([], directory).setting != "submitted":
                    return
                request = self._request([], directory)
            except Refused as error:
                yield Finding(
                    "warn", header.SUBJECT, f"not tried: {error}", "Those are options of this command too."
                )
                return
            answer, refused = self._system.dry_run(request, log), header.Header(request, log)
            # After an unclear answer nothing more is tried: a wrapper may have made a real job of the dry run.
            if answer.verdict == "refused":
                self._changes = refused.mend_by_dry_runs(answer.words, attempt)
        if self._changes:
            yield refused.finding(answer.words, self._changes)
        else:
            yield header.verdict(self._system.title, answer)

    def findings(self) -> Iterator[Finding]:
        """Raises `Refused` for options that make no job, and `KeyboardInterrupt` once the job is canceled."""
        self._doctor.sessions.mkdir(parents=True, exist_ok=True)
        # Beside the sessions, where the nodes can read it.
        with tempfile.TemporaryDirectory(
            prefix=".doctor-", dir=self._doctor.sessions, ignore_cleanup_errors=True
        ) as name:
            directory = Path(name)
            job_plan = self._target(self._changes, directory)
            program, finding = self._build(directory)
            wanted = self._wanted().model_dump(exclude_defaults=True)
            plan = TrialPlan(wanted, self._changes, trials.least_on_a_node(job_plan), program)
            if job_plan.setting == "submitted":
                result = yield from self._in_a_job_that_starts(plan, directory)
            else:
                *_, result = trials.results(plan, directory)
        self.measured = result.measured
        yield from result.findings
        if finding:
            yield finding

    def _wanted(self) -> ResourceDescription:
        """Returns the doctor's description with the size of its job."""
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
        return wanted.model_copy(update=changes)

    def _target(self, changes: Sequence[Change], directory: Path) -> JobPlan:
        return runs.resolve(mends.applied(self._wanted(), self._doctor.machine.reference, changes, directory))

    def _request(self, changes: Sequence[Change], directory: Path) -> JobRequest:
        """Returns the job of any run, whose script starts the doctor's trials in place of a pilot."""
        request = self._target(changes, directory).config.job
        search_path = [str(Path(entry).absolute()) for entry in sys.path]
        start = f"exec {shlex.join([sys.executable, '-I', '-c', _IN_THE_JOB, str(directory), *search_path])}"
        # Each trial runs the `setup` lines itself. Here they run only if the interpreter needs them.
        at_once = f"! {shlex.quote(sys.executable)} -I -S -c '' 2>/dev/null || {start}"
        mark = _files(Session(directory)).mark
        return replace(request, setup=(at_once, *request.setup, start), mark=mark)

    def _in_a_job_that_starts(
        self, plan: TrialPlan, directory: Path
    ) -> Generator[Finding, None, TrialResult]:
        """A job that may never start is followed by one without the option that its reason points to."""
        place = Session(directory)
        try:
            return (yield from self._in_a_job(plan, place))
        except _NeverStarts as error:
            reason = str(error)
        text = f"{self._system.title} took the job and held it in the queue, so it was canceled:\n{reason}"
        remedy = "Change that, and probe again. Here `batch_options` is --batch-option, and other keys are options too."
        before = self._changes
        for change in header.Header(self._request(before, directory), place.log).suspects(reason):
            self._changes = [*before, change]
            with contextlib.suppress(_NeverStarts):
                result = yield from self._in_a_job(plan, Session(Path(tempfile.mkdtemp(dir=directory))))
                if any(each.subject == JOB and each.verdict == "ok" for each in result.findings):
                    yield Finding(
                        "FAIL", "job's start", text, "It starts with the machine file below.", change
                    )
                    return result
        return TrialResult([Finding("FAIL", JOB, text, remedy)])

    def _in_a_job(self, plan: TrialPlan, place: Session) -> Generator[Finding, None, TrialResult]:
        """Yields a finding if the header had to be changed. `place` is a directory with a session's names."""
        signals = Signals()
        _files(place).directory.mkdir(parents=True)
        jobs: list[JobHandle] = []
        refusals: list[JobRefused] = []

        def submit(more: Sequence[Change]) -> str | None:
            changes = [*self._changes, *more]
            (place.directory / trials.PLAN_FILE).write_bytes(
                msgspec.json.encode(replace(plan, changes=changes))
            )
            try:
                request = self._request(changes, place.directory)
                jobs.append(submission.start(place, 1, request, str(paths.current_directory())))
            except JobRefused as error:
                refusals.append(error)
                return error.words
            return None

        with signals.caught(term=True):
            try:
                if (said := submit([])) is not None:
                    refused = header.Header(self._request(self._changes, place.directory), place.log)
                    if not (changes := refused.mend_by_submitting(said, submit)):
                        raise refusals[0]
                    self._changes = [*self._changes, *changes]
                    yield refused.finding(said, changes)
            except Refused as error:
                return TrialResult(
                    [Finding("FAIL", JOB, str(error), "Those are options of this command too.")]
                )
            return self._wait(place, jobs[-1], signals)

    def _wait(self, place: Session, job: JobHandle, signals: Signals) -> TrialResult:
        """Raises `_NeverStarts` or `KeyboardInterrupt` once the job is canceled."""
        progress = Progress(place, SessionState())
        progress.say(f"Submitted {phrases.job(job)}.")
        pause, next_poll, waits = _PAUSE_SECONDS, 0.0, ""
        held_since: float | None = None
        while not (signals.interrupts or signals.terminated):
            if (result := _read(place)) and result.is_final:
                self._let_end(job)
                return result
            if time.monotonic() > next_poll:
                pause = min(1.5 * pause, self._doctor.machine.batch.poll_seconds)
                next_poll = time.monotonic() + pause
                status = liveness.of_submitted(place.host, job, _files(place)).status
                if status and status.phase == "ended":
                    return _after_the_end(place, job, status)
                if status and status.phase == "queued" and phrases.queue(status) != waits:
                    progress.say(waits := phrases.queue(status))
                if status and status.may_never_start:
                    held_since = held_since or time.monotonic()
                    if time.monotonic() - held_since > _NEVER_STARTS_AFTER_SECONDS:
                        self._cancel(job, progress)
                        raise _NeverStarts(status.words)
                elif status:
                    held_since = None
            time.sleep(_PAUSE_SECONDS)
        progress.say("Interrupted: canceling the job.")
        self._cancel(job, progress)
        raise KeyboardInterrupt

    def _cancel(self, job: JobHandle, progress: Progress) -> None:
        try:
            self._system.cancel(job)
        except BatchError as error:
            progress.say(f"warning: {phrases.job(job)} may still be there, so cancel it yourself: {error}")
        else:
            self._let_end(job)

    def _let_end(self, job: JobHandle) -> None:
        """Waits a little for the job's end, when PBS and LSF write into its directory, which is then removed."""
        for pause in _PAUSES_AT_THE_END:
            time.sleep(pause)
            if (status := self._system.status(job)) is None or status.phase == "ended":
                return

    def _build(self, directory: Path) -> tuple[str | None, Finding | None]:
        """Returns the MPI program, or why there is none. It is built here, as nodes may have no compiler."""
        doctor = self._doctor
        if doctor.compiler is None or doctor.machine.launch.method == "fork":
            why = "`fork` starts no MPI" if doctor.compiler else "there is no MPI compiler"
            return None, Finding(
                "warn", "MPI world", f"not tried, since {why}", "See --mpicc and --launch-method."
            )
        source, program = directory / "world.c", directory / "world"
        source.write_text(_WORLD)
        status, _, err = run(
            [doctor.compiler, str(source), "-o", str(program)], environment=doctor.environment
        )
        if status == 0:
            return str(program), None
        text = "\n".join([f"{doctor.compiler} cannot build an MPI program", *err.splitlines()[-3:]])
        return None, Finding(
            "FAIL", "MPI world", text, "Load the compiler's module, or name another with --mpicc."
        )


def _files(place: Session) -> JobFiles:
    return place.job_files(job_directory(1))


def _read(place: Session) -> TrialResult | None:
    # A listing refreshes NFS's memory that the file was not there.
    if trials.RESULT_FILE not in os.listdir(place.directory):
        return None
    try:
        return msgspec.json.decode((place.directory / trials.RESULT_FILE).read_bytes(), type=TrialResult)
    except (OSError, msgspec.DecodeError):
        return None


def _after_the_end(place: Session, job: JobHandle, status: JobStatus) -> TrialResult:
    """Returns what a job that has ended has found, and why it did not finish if it did not."""
    # On a shared file system the job's last words can arrive after the news of its end.
    for pause in (0, 0.5, 1.5):
        time.sleep(pause)
        if (result := _read(place)) and result.is_final:
            return result
    log = last_lines(place.log, 6)
    if result is None and (about_python := starts.about_the_interpreter(log)):
        text = f"{sys.executable} does not start in the job, or finds no Ensemble there:\n{about_python}"
        return TrialResult([Finding("FAIL", starts.ON_NODES, text, starts.SHARED_PYTHON)])
    cause = liveness.post_mortem(place, Job(1, 0, job_directory(1), handle=job), status)
    remedy = "Give a longer --walltime." if cause.kind == "walltime" else "Fix that, and probe again."
    ended = Finding("FAIL", JOB, phrases.cause(cause), remedy)
    return replace(result, findings=[*result.findings, ended]) if result else TrialResult([ended])
