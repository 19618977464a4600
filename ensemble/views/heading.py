"""Builds the first rows of every view of a whole session."""

import time

from ensemble.session import liveness
from ensemble.session.job_statuses import UNCLAIMED
from ensemble.text import count
from ensemble.views import phrases, pool_phrases
from ensemble.views.observer import Observer

Rows = list[tuple[str, str]]


def heading(observer: Observer) -> Rows:
    state = observer.state
    rows = [
        ("Session", observer.session.name),
        ("Resource", _place(observer)),
        ("State", f"{state.state}: {phrases.counts(state)}"),
    ]
    if state.ended is None:
        rows += _of_the_jobs(observer) if state.pools else [*_of_the_job(observer), *_successor(observer)]
    if until := state.idle_until:
        lines = phrases.idle(observer.session, state, max(until - time.time(), 0)).splitlines()
        rows += [("" if number else "Idle", line.strip()) for number, line in enumerate(lines)]
    return rows + ([("Cause", phrases.cause(state.cause))] if state.cause else [])


def _place(observer: Observer) -> str:
    config, state = observer.config, observer.state
    place = [config.resource]
    if state.pools and (names := [pool.name for pool in state.pools.pools if pool.name]):
        place.append(f"pool{'s' if len(names) > 1 else ''} {phrases.line(', '.join(names), 100)}")
    elif state.nodes and not state.pools:
        place.append(count(len(state.nodes), "node"))
    if config.rehearsal:
        place.append("rehearsed here")
    submitted = state.job.handle if state.job and not state.pools else None
    if submitted and submitted.system != "local":
        place.append(phrases.job(submitted))
    return ", ".join(place)


def _of_the_job(observer: Observer) -> Rows:
    if (status := observer.job) is None:
        return [
            ("Job", "There is no word of it from here, so it may have ended since the journal's last line.")
        ]
    if status.phase == "queued" and observer.state.started is None:
        return [("Queue", phrases.queue(status))]
    if status.phase == "ended" and observer.state.live_jobs and observer.successor():
        return [("Job", "It has died. The tasks that it was running start again in its successor.")]
    if status.is_suspended:
        return [("Job", "The batch system has suspended it. This time counts against no limit.")]
    return []


def _successor(observer: Observer) -> Rows:
    if (waiting := observer.successor()) is None:
        return []
    name, status = phrases.job(waiting.handle) if waiting.handle else "A job", waiting.answer.status
    if status and status.phase == "running":
        return [("Successor", f"{name} is starting.")]
    if status and observer.liveness.has_ended:
        return [("Successor", f"{name}. {phrases.queue(status)}")]
    return [("Successor", f"{name} is queued behind this one, and is canceled unless it is needed.")]


def _of_the_jobs(observer: Observer) -> Rows:
    jobs = observer.state.live_jobs
    unclaimed = [job for job in jobs if observer.status_of(job) == UNCLAIMED]
    if len(unclaimed) < len(jobs):
        rows = [("Jobs", pool_phrases.by_phase(jobs))]
        needs_a_client = any(job.settings and not job.settings.job.submit_from_jobs for job in unclaimed)
    else:
        rows = [("Jobs", "; ".join(filter(None, ["none runs or is queued", pool_phrases.by_phase(jobs)])))]
        needs_a_client = True
    if needs_a_client and not liveness.has_live_client(observer.session):
        command = phrases.command("resume", observer.session)
        rows.append(("", f"No client is there to submit any. To continue: {command}"))
    return rows
