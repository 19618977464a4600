"""Starts an incremental run: in a new session, in one that has ended, or in one whose job is queued or running."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ensemble import terminal
from ensemble.client import provenance, resume
from ensemble.client.incremental import finding, live, wording
from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.edit import Edit, compare, results_taken_again
from ensemble.client.incremental.written import WrittenWorkflow
from ensemble.client.job import rehearse
from ensemble.client.job.target import JobPlan
from ensemble.client.session_client import SessionClient
from ensemble.client.submit import submit
from ensemble.journal.records import Notice
from ensemble.journal.state import SessionState
from ensemble.model.states import DONE
from ensemble.session import store
from ensemble.session.directory import Session

_RETRY_SECONDS = 1


class Started(NamedTuple):
    client: SessionClient
    warnings: list[str]


@dataclass
class Start:
    """Holds what a run brings, whichever way it goes."""

    written: WrittenWorkflow
    choices: Choices
    start_heartbeat: Callable[[Session], None]
    before_submitting: Callable[[JobPlan], object]
    stop: threading.Event

    def anywhere(self, rehearsal: bool) -> Started:
        """Goes on in the workflow's session, or starts its first."""
        request = self.written.request
        with finding.one_at_a_time(request.origin, self.stop):
            session = finding.session_for(request, self.choices.session, rehearsal)
            if session is None:
                terminal.say(
                    f"{store.home()} has no session called '{request.title}', so this run starts one."
                )
                return self._in_new_session(rehearsal)
        return self._in_session(session)

    def _in_new_session(self, rehearsal: bool) -> Started:
        request = planned = self.written.request
        workflow, later = request.workflow, []
        if self.choices.names_tasks:
            edit = compare(None, SessionState(), self.written, self.choices)
            show(edit, None)
            planned, later = edit.to_run(), edit.message().records_at(time.time())
            workflow = replace(workflow, pipelines=[], groups={})
        job_plan = rehearse.resolve_as_asked(planned, rehearsal)
        self.before_submitting(job_plan)
        client = submit(workflow, job_plan, self.start_heartbeat, self.stop, later=later)
        return Started(client, job_plan.warnings)

    def _in_session(self, session: Session) -> Started:
        """Brings the session up to date. If it has ended when this returns, there was nothing to run."""
        client = SessionClient.open(session)
        while client.has_a_job():
            edit = compare(session, client.state, self.written, self.choices)
            warnings = live.prepare(client, edit, self.stop).warnings
            show(edit, session)
            retaken = results_taken_again(session, edit)
            if edit.changes_nothing and not retaken:
                return Started(client, warnings)
            notices = (Notice(0, warning) for warning in warnings)
            answer = client.request(
                edit.message(*retaken, *provenance.records(edit.request), *notices), self.stop
            )
            if not answer.refusal:
                return Started(client, warnings)
            self.stop.wait(_RETRY_SECONDS)  # Another edit, or the job's end, has come first.
            client.read()
        client.await_the_end(self.stop)
        edit = compare(session, client.state, self.written, self.choices)
        show(edit, session)
        retaken = results_taken_again(session, edit)
        is_up_to_date = edit.difference.changes_nothing and not retaken and client.state.state == DONE
        changes = resume.Changes(
            later=[] if is_up_to_date else edit.message(*retaken).records_at(time.time())
        )
        resumed = resume.go_on(client, edit.request, changes, self.start_heartbeat, self.before_submitting)
        return Started(client, resumed.warnings if resumed else [])


def show(edit: Edit, session: Session | None) -> None:
    terminal.say("\n".join(wording.lines(edit.difference, session.name if session else None)))
    for warning in edit.warnings:
        terminal.say(f"warning: {warning}")
