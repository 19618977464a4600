"""Checks what a session without pools does about successors, and about the site's limit on jobs."""

from ensemble.journal import records

_HIDE_A_JOB = ("silent batch system", "failed scancel", "stalled call", "full disk")
_LEAVE_A_SUCCESSOR = (*_HIDE_A_JOB, "killed pilot", "killed client", "crashed node", "frozen pilot")


def before_record(world, record):
    state, kind = world.truth.state, type(record)
    if state.pools:
        return
    if kind is records.JobWithdrawn:
        world.faults.note("withdrawn job")
    elif kind is records.JobSubmitted and _is_successor(job := world.batch_system.jobs[record.handle.id]):
        is_by_itself = job.pilot and world.current_host() is job.pilot.host
        world.faults.note("successor that takes over" if is_by_itself else "successor")
    elif kind is records.SessionEnded and record.cause and state.allocations > 1:
        # A job that takes the place of a queued one is a command's own, which reports the refusal.
        is_further = state.jobs[-2].cause is None or state.jobs[-2].cause.kind != "canceled"
        if is_further and "MaxSubmitJob" in record.cause.message:
            world.fail("the site's limit on jobs has ended a chain")


def after_pilot(world, pilot):
    """Checks that a successor which has run nothing was of no use, and could not have been canceled."""
    state = world.truth.state
    if not _is_successor(pilot.job) or any(job.handle == pilot.job.handle for job in state.jobs):
        return
    has_a_job = any(job.handle == state.job.handle for job in world.batch_system.live_jobs())
    is_its_turn = pilot.job.number.startswith(f"after-{state.job.number}-") and not has_a_job
    is_left = state.ended is None and not (state.pools or state.job.next_was_refused)
    if is_left and is_its_turn and not _has_had(world, _HIDE_A_JOB):
        world.fail("a successor has left a session that needs it")
    if not _has_had(
        world, (*_LEAVE_A_SUCCESSOR, *world.faults.events, "unconfirmed submission", "joined job")
    ):
        world.fail("a successor that is not needed has started")


def after_cancel(world, state):
    """Checks that a canceled session has no successor in the queue, unless a process is still submitting it."""
    if state.ended is None or _has_had(world, _HIDE_A_JOB) or len(world.processes) > 1:
        return
    for job in world.batch_system.live_jobs():
        if _is_successor(job) and job.phase == "queued" and int(job.number.split("-")[1]) <= len(state.jobs):
            world.fail("a cancel has left a successor behind")


def _is_successor(job):
    return isinstance(job.number, str)


def _has_had(world, kinds):
    return any(world.faults.counts[kind] for kind in kinds)
