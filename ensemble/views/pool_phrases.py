"""Builds the phrases about a session's pools: which jobs they have, and why they submit no further one."""

from collections import Counter
from collections.abc import Iterable

from ensemble.journal.jobs import Job
from ensemble.journal.records import PoolHeld
from ensemble.journal.state import SessionState
from ensemble.views import phrases

_PHASES = ("running", "suspended", "starting", "ending", "queued", "to be submitted")


def phase(job: Job) -> str:
    """Says in a word or a few what a live job does, as far as the journal knows."""
    if job.closing:
        return "ending"
    if job.started is None and not job.is_joined:
        return "queued" if job.handle else "to be submitted"
    return "starting" if job.ready is None else job.state.lower()


def by_phase(jobs: Iterable[Job]) -> str:
    """Counts live jobs by what they do."""
    phases = Counter(map(phase, jobs))
    return ", ".join(f"{phases[each]:,} {each}" for each in _PHASES if phases[each])


def in_brief(state: SessionState) -> str:
    """Returns the counts of tasks and, while a session with pools goes on, those of its jobs."""
    if state.pools is None or state.ended is not None:
        return phrases.counts(state)
    return f"{phrases.counts(state)}; jobs: {by_phase(state.live_jobs) or 'none'}"


def holds(state: SessionState) -> list[PoolHeld]:
    """Returns why each pool that is held back submits no further job."""
    if state.pools is None or state.ended is not None:
        return []
    found = (state.holds.get(pool.name) for pool in state.pools.pools)
    return [hold for hold in found if hold and hold.kind]


def hold_in_words(hold: PoolHeld) -> str:
    again = f" (next at {phrases.clock(hold.until)})" if hold.until else ""
    return hold.message.rstrip(".") + again
