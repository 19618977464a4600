"""Runs a script incrementally: each `run()` is compared with what the session has from the same `run()` before."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import msgspec

from ensemble.client import plan_hook, provenance, resume
from ensemble.client.follow import Follower
from ensemble.client.incremental import finding, live
from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.edit import Edit, results_taken_again
from ensemble.client.incremental.start import show
from ensemble.client.job import rehearse
from ensemble.client.job.admission import Admission
from ensemble.client.job.request import RunRequest
from ensemble.client.job.target import JobPlan
from ensemble.client.manager.incremental.comparison import Comparison
from ensemble.client.manager.options import Options
from ensemble.client.manager.scriptrun import ScriptRun
from ensemble.client.session_client import SessionClient, has_another_client
from ensemble.client.submit import submit
from ensemble.journal.records import Notice, Record
from ensemble.journal.state import SessionState
from ensemble.model.states import DONE
from ensemble.session import liveness, store
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.terminal import say
from ensemble.views import summary
from ensemble.views.observer import Observer
from ensemble.workflow.pipeline import Pipeline
from ensemble.workflow.task import Task


class IncrementalRun(ScriptRun):
    """Goes on in the script's latest session. What that has never had is run as in any other."""

    def __init__(self, options: Options, choices: Choices) -> None:
        super().__init__(options)
        self._choices = choices
        self._stored_batches = 0
        self._attends = False
        """Whether this script is the session's client, so that a job which runs is working for it."""

    def start(
        self,
        workflow: Collection[Pipeline],
        services: Sequence[Task],
        request: RunRequest,
        warnings: Sequence[str],
    ) -> None:
        rehearsal = None if plan_hook.on_run else rehearse.is_asked_for()
        session = finding.session_for(request, self._choices.session, rehearsal)
        if not (session or plan_hook.on_run or self._choices.only):
            say(f"{store.home()} has no session called '{request.title}', so this run starts one.")
            super().start(workflow, services, request, warnings)
            return
        request = replace(self._prepared(request), warnings=[*request.warnings, *warnings])
        if plan_hook.on_run:
            state = Observer(session).state if session else SessionState()
            self._look_into(session, state)
            with self._compared(session, state, workflow, services, request) as comparison:
                if comparison:
                    plan_hook.on_run(plan_hook.Compared(session, state, comparison.edit()))
        elif session is None:
            self._start_with_only(workflow, services, request)
        else:
            client = self._open(session)
            self._look_into(session, client.state)
            self._go_on(client, workflow, services if self.changes.batch == 1 else (), request)

    def extend(self, workflow: Collection[Pipeline], request: RunRequest) -> None:
        assert self._follower is not None, "an earlier run() has made it"
        client, changes, request = self._follower.client, self.changes, self._prepared(request)
        client.read()
        if changes.batch <= self._stored_batches:
            self._go_on(client, workflow, (), request)
            return
        if changes.uids:
            changes.uids.avoid_the_sessions()
        super().extend(workflow, request)

    def _prepared(self, request: RunRequest) -> RunRequest:
        return replace(request, workflow=replace(request.workflow, prepare=self._calls.environments.build))

    def _open(self, session: Session) -> SessionClient:
        """Reads the session. It waits for the end of a job that has work from another `run()` than this one."""
        client = SessionClient(SessionJournal(session, self.changes.state))
        client.journal.read_all()
        with self._while_running(None):
            if client.has_a_job():
                client.check_takes_work()
                if session.config().sid and liveness.has_live_client(session):
                    raise has_another_client(session)
                unended = (each.spec for each in client.state.pipelines.values() if not each.ended)
                if not any(each.is_written and (each.batch or 1) != self.changes.batch for each in unended):
                    return client
                say(
                    f"{session.name} is still at another run(); the script takes over when that job has ended."
                )
                Follower(client, self._signals).follow()
                self._raise_if_interrupted()
            client.await_the_end(self._signals.stop)
        return client

    def _look_into(self, session: Session | None, state: SessionState) -> None:
        self._keep_uids(session, state)
        if session:
            self._calls.read_from(session)
            self.changes.objects.shared = str(session.shared)

    @contextlib.contextmanager
    def _compared(
        self,
        session: Session | None,
        state: SessionState,
        workflow: Collection[Pipeline],
        services: Sequence[Task],
        request: RunRequest,
    ) -> Iterator[Comparison | None]:
        """Gives the batch's comparison, or None if a callback has ended the run. Callbacks can ask for the session."""
        comparison = Comparison(self.changes, session, state, request, self._choices)
        self._stored_batches = comparison.stored_batches
        self.session = session
        try:
            with self._while_running(None):
                comparison.unfold(workflow, services, self._signals.interruptible, self._signals.stop)
            self._raise_if_interrupted()
            yield None if self.was_stopped else comparison
        finally:
            comparison.abandon()
            if self._follower is None:  # The session is not the script's, so its `outputs` are not fetched.
                self.session = None

    def _start_with_only(
        self, workflow: Collection[Pipeline], services: Sequence[Task], request: RunRequest
    ) -> None:
        self._look_into(None, self.changes.state)
        with self._compared(None, self.changes.state, workflow, services, request) as comparison:
            if comparison is None:
                return
            show(edit := comparison.edit(), None)
            job_plan = rehearse.resolve_as_asked(edit.to_run())
            with self._while_running(job_plan):
                records = edit.message().records_at(time.time())
                client = submit(
                    request.workflow, job_plan, self._prepare, self._signals.stop, self.changes, records
                )
                self.session, self._job_plan = client.session, job_plan
                self._attend(client, comparison, job_plan.admission, job_plan.warnings)
                self._follow()

    def _go_on(
        self,
        client: SessionClient,
        workflow: Collection[Pipeline],
        services: Sequence[Task],
        request: RunRequest,
    ) -> None:
        """Brings the session up to date with one batch, and follows what has to run."""
        with self._compared(client.session, client.state, workflow, services, request) as comparison:
            if comparison is None:
                return
            revisions = client.state.revisions
            client.read()
            if not (client.has_a_job() and self._in_its_job(client, comparison)):
                client.await_the_end(self._signals.stop)
                if client.state.revisions != revisions:
                    raise has_another_client(client.session)
                self._after_its_end(client, comparison)

    def _in_its_job(self, client: SessionClient, comparison: Comparison) -> bool:
        """Gives the edit to the session's job, and follows it. Returns False if that job has ended first."""
        session, stop = client.session, self._signals.stop
        edit = comparison.edit()
        job_plan = live.check(session, edit) if self._attends else live.prepare(client, edit, stop)
        warnings = job_plan.warnings
        retaken = results_taken_again(session, edit)
        show(edit, session)
        in_job = job_plan if edit.pools else self._job_plan or job_plan
        with self._while_running(self._job_plan):
            if not (self._attends and _changes_nothing(comparison, edit, retaken)):
                self._prepare(session)
                notices = (Notice(0, warning) for warning in warnings)
                message = edit.message(*retaken, *provenance.records(edit.request), *notices)
                answer = client.request(msgspec.structs.replace(message, by_script=True), stop)
                if answer.too_late:
                    return False
                if answer.refusal:
                    raise has_another_client(session)
            self._attends = True
            self._attend(client, comparison, in_job.admission, warnings)
            self._follow()
        return True

    def _after_its_end(self, client: SessionClient, comparison: Comparison) -> None:
        session, state = client.session, client.state
        show(edit := comparison.edit(), session)
        retaken = results_taken_again(session, edit)
        resumed = None
        with contextlib.ExitStack() as stack:

            def before_submitting(job_plan: JobPlan) -> None:
                stack.enter_context(self._while_running(job_plan))
                self._calls.open(session)

            # What has failed in another run() is for that one to see to.
            is_settled = state.state == DONE or bool(edit.difference.revision.dormant)
            if is_settled and _changes_nothing(comparison, edit, retaken):
                resume.take_lists(session, edit.request)
            else:
                records = edit.message(*retaken).records_at(time.time())
                changed = resume.Changes(later=records, automatic=self.changes.batch > 1)
                resumed = resume.go_on(
                    client, edit.request, changed, self._heartbeat.start, before_submitting, has_script=True
                )
            self._calls.open(session)
            if resumed:
                self._job_plan, self._attends = resumed.job_plan, True
                self._attend(client, comparison, resumed.job_plan.admission, resumed.warnings)
                self._follow()
                return
        self._attend(client, comparison, self._job_plan.admission if self._job_plan else None, ())
        say(f"Nothing is left to run.\n{summary.render(session, state)}")

    def _attend(
        self,
        client: SessionClient,
        comparison: Comparison,
        admission: Admission | None,
        warnings: Sequence[str],
    ) -> None:
        """Has the script's objects follow the session from now on."""
        changes = self.changes
        changes.connect(client, admission)
        comparison.hand_over()
        if changes.uids and not changes.is_idle:
            changes.uids.avoid_the_sessions()
        if self._follower is None:
            if changes.note not in client.journal.listeners:
                client.journal.listeners.append(changes.note)
            self._mirrors.start(client.session)
            self._follower = Follower(client, self._signals, changes, warnings)


def _changes_nothing(comparison: Comparison, edit: Edit, retaken: Sequence[Record]) -> bool:
    difference = edit.difference
    return edit.changes_nothing and not (difference.reasons or retaken) and comparison.has_ended_well()
