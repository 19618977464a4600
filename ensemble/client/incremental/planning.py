"""Makes the plan of an incremental run, and changes nothing."""

from ensemble.client.incremental import finding, live, wording
from ensemble.client.incremental.choices import Choices
from ensemble.client.incremental.edit import Edit, compare
from ensemble.client.incremental.written import WrittenWorkflow
from ensemble.client.plan import planner
from ensemble.journal.state import SessionState
from ensemble.session.directory import Session
from ensemble.views.observer import Observer
from ensemble.views.planned import Plan, PlannedEdit


def make(written: WrittenWorkflow, choices: Choices, everything: bool) -> Plan:
    session = finding.session_for(written.request, choices.session, rehearsal=None)
    state = Observer(session, packs_copies=True).state if session else SessionState()
    return of_edit(session, state, compare(session, state, written, choices), everything)


def of_edit(session: Session | None, state: SessionState, edit: Edit, everything: bool) -> Plan:
    request = edit.to_run()
    is_live = session is not None and state.ended is None
    if session and is_live:
        live.check(session, edit)
        request = live.in_its_job(session, request)
    plan = planner.make(request, session, len(state.jobs) + (not is_live))
    difference, name = edit.difference, session.name if session else None
    plan.edit = PlannedEdit(
        name,
        difference.reasons,
        [task.path for task in difference.removed],
        wording.lines(difference, name, everything),
    )
    plan.warnings += edit.warnings
    if is_live:
        plan.notes.append(
            "The session's present jobs would take these tasks too, so fewer new ones may be submitted."
            if plan.pools
            else "The session has a job, which would take these tasks beside those that it is running."
        )
    return plan
