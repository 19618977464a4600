"""Does for a session what no running pilot does: closes a dead job, answers requests, and submits the next job.

Any number of processes may try these at once. Each decides anew from the latest state, and one commit wins.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ensemble.batch.base import JobRefused
from ensemble.exceptions import Refused
from ensemble.journal import queries, records
from ensemble.journal.jobs import Job
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.job import JobHandle
from ensemble.model.states import CANCELED
from ensemble.session import liveness, requests, submission, successors, work_requests
from ensemble.session.config import Config
from ensemble.session.messages import Cancel, Join, Request
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal
from ensemble.session.successors import Successor
from ensemble.text import count

_WHY_ANOTHER_JOB = {
    "walltime": "the job reached its walltime",
    "preempted": "the job was preempted",
    "node_lost": "a node was lost",
}


def close_dead_job(monitor: Monitor, may_go_on: bool, cause: Cause | None = None) -> None:
    """Records the end of a job that the monitor has found dead, and unless it `may_go_on`, of the session.

    Raises `OSError` if the journal cannot be written.
    """
    journal, job = monitor.journal, monitor.state.job
    if monitor.state.pools:
        while journal.commit(
            lambda: monitor.closing_records(may_go_on, cause) if monitor.liveness.is_gone else []
        ):
            monitor.poll()
        return
    if job is None or not monitor.liveness.has_ended:
        return
    if job.has_pilot and not journal.reader.missing:
        journal.take_over_from_the_dead()
        journal.session.host.disk.remove(journal.session.job_files(job.directory).contact)
    journal.commit(lambda: monitor.closing_records(may_go_on, cause))
    successors.cancel_needless(journal.session, journal.state)


def submit_next_job(journal: SessionJournal, last: Job) -> None:
    """Sees to the job that is to follow the `last` one, of which no task may be alive, unless a client has canceled.

    If the site's limit on jobs refuses it, the session still `continues` afterwards.
    """
    session, state = journal.session, journal.state
    config = session.config()
    wanted = config.job
    notices: list[records.Notice] = []

    def decide() -> list[Record]:
        nonlocal wanted
        if not _awaits_one_after(last, state):
            return []
        wanted = replace(config.job, nodes=_nodes_for(state, config))
        notices[:] = [_going_on(journal, last, wanted.nodes)]
        return [submission.request(session, last.number + 1)]

    answer_requests(journal)
    if not go_on_in_a_successor(journal, last):
        journal.commit(decide)
    if job := submission.own_request(journal):
        try:
            submission.submit(journal, job, wanted, config.origin, notices=notices)
        except (Refused, OSError) as error:
            if isinstance(error, JobRefused) and error.is_at_limit:
                submission.withdraw(journal, job)
            else:
                submission.give_up(journal, job, error)
    successors.cancel_needless(session, state)


def leave_to_others(journal: SessionJournal, last: Job) -> None:
    """Does what a job that cannot submit can do for the next: uses its successor, or makes way for a smaller job."""
    session, state = journal.session, journal.state
    answer_requests(journal)
    has_client = liveness.has_live_client(session)
    if (
        not go_on_in_a_successor(journal, last, of_any_size=not has_client)
        and has_client
        and state.job is last
    ):
        successors.cancel(session, state, successors.usable(session, state))


def go_on_in_a_successor(journal: SessionJournal, last: Job, of_any_size: bool = False) -> bool:
    """Makes a successor the next job, and returns whether there was one that suits.

    One that is still queued has to be of the size that the work needs, unless it may be `of_any_size`.
    """
    session, state = journal.session, journal.state
    waiting = successors.first_waiting(session, state)
    if not (waiting and waiting.handle and (status := waiting.answer.status)):
        return False
    needed = _nodes_for(state, session.config())
    if not (of_any_size or status.phase == "running" or waiting.handle.nodes == needed):
        return False
    go_on_in(journal, last, waiting.successor, waiting.handle)
    return state.job is not last


def go_on_in(journal: SessionJournal, last: Job, successor: Successor, handle: JobHandle) -> None:
    """Records that this successor is the job after the `last` one, unless the session has gone another way."""
    session, state = journal.session, journal.state

    def decide() -> list[Record]:
        if not _awaits_one_after(last, state) or not successors.is_usable(successor, state):
            return []
        now, number = session.host.time(), last.number + 1
        return [
            records.JobRequested(now, number, successor.directory, session=str(session.directory)),
            _going_on(journal, last, handle.nodes),
            records.JobSubmitted(now, handle, job=number),
        ]

    journal.commit(decide)


def _awaits_one_after(last: Job, state: SessionState) -> bool:
    """Returns whether a job is to follow this one. Once another has asked to join, that is up to the coordinator."""
    return state.job is last and state.continues and not state.pools


def _going_on(journal: SessionJournal, last: Job, nodes: int) -> records.Notice:
    config = journal.session.config()
    size = "" if config.job.system == "local" else f", on {count(nodes, 'node')}"
    why = _WHY_ANOTHER_JOB.get(last.cause.kind if last.cause else "", "the pilot died")
    which = f"job {journal.state.allocations + 1} of {config.max_allocations}"
    return records.Notice(journal.session.host.time(), f"Continuing in {which}{size}: {why}.")


def answer_requests(journal: SessionJournal, is_gone: Callable[[], bool] = lambda: False) -> None:
    """Answers the requests that need no pilot, unless one runs. A script's changes wait for the next pilot.

    No job can join after another's end, until that one `is_gone`: its tasks may still be running. Nor can one
    join while another is being submitted, whose submitter may yet end the session.
    """
    session, state = journal.session, journal.state
    while journal.commit(
        lambda: _answers(state, requests.after(session, state.answered), session.host.time(), is_gone())
    ):
        requests.remove_answered(session, state.answered)


def _answers(state: SessionState, waiting: list[Request], now: float, is_gone: bool) -> list[Record]:
    job = state.job
    if state.ended is not None:
        late = (each for each in waiting if isinstance(each.message, (Cancel, Join, *work_requests.KINDS)))
        return refusals(((each.sender, each.number) for each in _in_turn(late, state)), now)
    if job is None or job.has_pilot or state.pools:
        return []
    joins = [each.message for each in waiting if isinstance(each.message, Join)]
    if joins and (is_gone if job.ended is not None else job.handle):
        return [records.PoolsDefined(now, joins[0].pools)]  # Its coordinator answers all the rest.
    for request in waiting:
        # A job that is in the queue has to be canceled first, which the request's sender sees to.
        if isinstance(message := request.message, Cancel) and message.uids is None and job.ended is not None:
            ending = queries.ended_early(state, now, Cause("canceled", message.reason), 0)
            return [*with_session_canceled(waiting, now), *ending]
    answers: list[Record] = []
    ended: set[str] = set()
    for request in _in_turn((each for each in waiting if _cancels_tasks(each)), state):
        cancel = request.message
        assert isinstance(cancel, Cancel), "only those were chosen"
        for uid in cancel.uids or ():
            if (task := state.tasks.get(uid)) and task.ended is None and uid not in ended:
                ended.add(uid)
                answers.append(
                    records.TaskEnded(now, uid, CANCELED, AttemptEnd(cause=Cause("canceled", cancel.reason)))
                )
        answers.append(records.RequestAnswered(now, request.sender, request.number))
    work = _in_turn((each for each in waiting if isinstance(each.message, work_requests.KINDS)), state)
    # One at a time, since each depends on the state that the last has left.
    return work_requests.answer(state, work[0], now) if work and not answers else answers


def with_session_canceled(waiting: Iterable[Request], now: float) -> list[Record]:
    """Returns the answers to all waiting requests, as a session is canceled without a pilot."""
    answers: list[Record] = []
    for sender, number, message in waiting:
        is_applied = isinstance(message, Cancel) and message.uids is None
        refusal = "" if is_applied else "the session was canceled"
        answers.append(records.RequestAnswered(now, sender, number, refusal, too_late=not is_applied))
    return answers


def refusals(waiting: Iterable[tuple[str, int]], now: float) -> list[Record]:
    """Returns the answers to requests that have come too late, and must not reach a later job."""
    return [
        records.RequestAnswered(now, sender, number, "the session had ended", too_late=True)
        for sender, number in waiting
    ]


def _cancels_tasks(request: Request) -> bool:
    return isinstance(request.message, Cancel) and request.message.uids is not None


def _in_turn(chosen: Iterable[Request], state: SessionState) -> list[Request]:
    """Returns those of the requests that can be answered without passing over an earlier one of their sender."""
    last, found = dict(state.answered), []
    for request in chosen:
        if request.number == last.get(request.sender, 0) + 1:
            last[request.sender] = request.number
            found.append(request)
    return found


def _nodes_for(state: SessionState, config: Config) -> int:
    from ensemble.session import sizing  # It loads the scheduler, and most sessions have one job.

    return sizing.nodes_for(state, config)
