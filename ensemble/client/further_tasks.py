"""Adds tasks to a session in whatever state it is, for `ensemble submit`.

A session that has a job gets a request. For one that has ended, the tasks and a new job go into one commit. Whoever
loses a race has changed nothing, and starts again from the state that the winner has left.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ensemble.client.session_client import AnotherClient, SessionClient, cannot_write
from ensemble.exceptions import Refused
from ensemble.journal.records import Record, SessionResumed
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import PipelineState
from ensemble.session import liveness, work_requests
from ensemble.session.config import Config
from ensemble.session.messages import Submit
from ensemble.session.ownership import SessionJournal


class NewJob(NamedTuple):
    config: Config
    prepare: Callable[[], None]
    """Is called once the job is this process's to submit."""
    attached: bool = False
    warnings: Sequence[str] = ()


class Planner(Protocol):
    """Knows what jobs the tasks need. Each method can raise `Refused`. The simulator in the tests has its own."""

    def check_fit(self, message: Submit) -> None:
        """Refuses tasks that the present job could never run."""

    def may_grow(self) -> bool:
        """Returns whether the session's resource leaves the size of its jobs to their tasks."""

    def job_for(self, state: SessionState, waits: bool) -> NewJob:
        """Returns the job for what is left in `state`. If it `waits`, it does so for further work as the last one."""


class Added(NamedTuple):
    pipeline: PipelineState
    new_job: NewJob | None = None


class FurtherTasks:
    """Takes one submission to one session."""

    def __init__(
        self, client: SessionClient, message: Submit, planner: Planner, stop: threading.Event
    ) -> None:
        self._client, self._session, self._state = client, client.session, client.state
        self._message, self._planner, self._stop = message, planner, stop

    def add(self) -> Added:
        """Adds the tasks, once."""
        if self._client.monitor.config.ends_with_client:
            raise Refused(
                f"{self._session.name} is an Executor's session, which takes work only from its script. "
                "Start another with `ensemble run`."
            )
        while True:
            try:
                self._client.await_a_known_job(self._stop)
                with contextlib.suppress(AnotherClient):
                    if added := self._to_the_job() if self._state.ended is None else self._with_a_new_job():
                        return added
            except OSError as error:
                raise cannot_write(self._session, error) from None

    def _to_the_job(self) -> Added | None:
        """Adds the tasks to a job that runs or is queued. Returns None if that job ends first."""
        job = self._client.job if self._state.pools is None else None
        try:
            self._planner.check_fit(self._message)
        except Refused:
            self._client.close_if_abandoned()
            if job is None:
                if self._state.ended is None:
                    raise
                return None
            if job.ended is not None:
                return None
            # A job for other work keeps its place in the queue.
            is_for_submits = all(
                task.stage.pipeline.spec.submitted for task in self._state.unfinished_tasks()
            )
            if job.started is None and is_for_submits and self._planner.may_grow():
                return self._in_place_of_the_job()
            raise
        answer = self._client.request(self._message, self._stop)
        return None if answer.too_late else Added(self._state.pipelines[answer.added])

    def _in_place_of_the_job(self) -> Added:
        """Adds the tasks with a job that is large enough for them too, and withdraws the one that is queued."""
        records, uid = work_requests.submitted(self._state, self._message, self._session.host.time())
        job = self._planner.job_for(self._after(records), waits=True)
        self._client.replace_job(records, job.config, job.prepare)
        return Added(self._state.pipelines[uid], job)

    def _with_a_new_job(self) -> Added:
        """Adds the tasks to an ended session, with a job for them alone."""
        client, session = self._client, self._session
        client.await_the_end(self._stop)
        now = session.host.time()
        added, uid = work_requests.submitted(self._state, self._message, now)
        records = [SessionResumed(now, automatic=True, only_new=True), *added]
        # A script that is between two runs may send its next one to this job.
        has_script = session.config().adaptive and liveness.has_live_client(session)
        job = self._planner.job_for(self._after(records), waits=has_script)

        def prepare() -> None:
            if not has_script:
                session.host.disk.remove(session.client_heartbeat)
            job.prepare()

        client.resume(records, job.config, prepare, job.attached, spares_updates=has_script)
        return Added(self._state.pipelines[uid], job)

    def _after(self, records: Sequence[Record]) -> SessionState:
        """Returns the state that the session would have after these records."""
        trial, state = SessionJournal(self._session), self._state
        trial.read_all()
        # With pools, a session that another has resumed may have no further job yet.
        marks = {(len(each.jobs), each.submissions, each.ended) for each in (trial.state, state)}
        if len(marks) > 1:
            raise AnotherClient
        trial.assume(records)
        return trial.state
