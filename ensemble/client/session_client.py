"""Starts, changes, resumes and cancels a session, for the commands, `AppManager` and `Executor` alike."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ensemble.batch.base import BatchError
from ensemble.collector import long_lived
from ensemble.exceptions import EnTKError, Refused
from ensemble.journal import queries
from ensemble.journal.jobs import Job
from ensemble.journal.records import CoordinatorMoved, JobEnded, PoolsDefined, Record, RequestAnswered
from ensemble.model.cause import Cause
from ensemble.session import (
    lifecycle,
    liveness,
    migration,
    requests,
    stored_templates,
    submission,
    successors,
)
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.session.messages import Cancel, Join, Message, Request
from ensemble.session.monitor import Monitor
from ensemble.session.ownership import SessionJournal
from ensemble.text import duration
from ensemble.views import phrases

if TYPE_CHECKING:
    from ensemble.client.pooled_jobs import PooledJobs

_PILOT_SECONDS = 25
_BATCH_SECONDS = 45
_CLEAN_UP_SECONDS = 30
_ANSWER_SECONDS = 600
_PROMPT_ANSWER_SECONDS = 3
_RESUME_SECONDS = 180
_CLEAR_UP_SECONDS = 1800
"""How long a session waits for the batch system to let go of a dead job before it gives up the next one."""


class AnotherClient(Refused):
    """Another process has changed the session first, and this one has changed nothing."""


class SessionClient:
    """Acts on one session for one process. Only one thread may use it at a time.

    Its requests are numbered, and stay in `unanswered` until the journal has their answers.
    """

    def __init__(self, journal: SessionJournal) -> None:
        self.journal, self.session, self.state = journal, journal.session, journal.state
        self.monitor = Monitor(journal)
        self.unanswered: deque[Request] = deque()
        self._host = self.session.host
        self._sender, self._sent = self._host.disk.unique_word(), 0
        self._dead_since: tuple[int, float] | None = None
        self._given_back: Job | None = None
        self._next_try: tuple[Job, float, float] | None = None
        """The job after which it has last submitted, when it may do so again, and the pause until then."""
        self._last_answer: RequestAnswered | None = None
        journal.listeners.insert(0, self._note)

    @cached_property
    def pooled(self) -> "PooledJobs":
        """Returns the part that sees to the jobs of a session with pools."""
        from ensemble.client.pooled_jobs import PooledJobs  # Most clients are spared the import.

        return PooledJobs(self.monitor)

    @classmethod
    def open(cls, session: Session) -> "SessionClient":
        client = cls(SessionJournal(session))
        with long_lived():
            client.journal.read_all()
        return client

    @classmethod
    def create(
        cls, journal: SessionJournal, config: Config, records: Sequence[Record], attached: bool = False
    ) -> "SessionClient":
        """Writes a new session's first records and its settings, and submits its first job."""
        stored_templates.store(journal.session, records)
        journal.create([*records, *_opening(journal, config)])
        journal.session.write_config(config)  # Last, since this file is what makes the directory a session.
        client = cls(journal)
        if config.pools:
            client.pooled.start()
        else:
            submission.submit(journal, client.job, config.job, config.origin, attached)
        return client

    @property
    def job(self) -> Job:
        """Returns the session's latest job."""
        return self.state.jobs[-1]

    def read(self) -> bool:
        """Applies the new records, and returns whether there were any."""
        return not self.monitor.has_concluded and self.journal.read()

    def send(self, message: Message) -> None:
        """Posts a request, and returns at once. Raises `OSError` if it cannot."""
        if isinstance(message, Cancel) and self.journal.reader.is_format_1:
            migration.post(self.session, message)
            return
        stored_templates.store(self.session, message)
        request = Request(self._sender, self._sent + 1, message)
        requests.post(self.session, request)
        self._sent += 1
        self.unanswered.append(request)

    def request(self, message: Message, stop: threading.Event) -> RequestAnswered:
        """Posts a request of one of `work_requests.KINDS`, and returns its answer, with `state` read up to there.

        While no pilot runs, this process answers, so it never waits for the queue. If the session ends first, or
        its job is dead, the answer is `too_late`: nothing has been applied, and nothing will be. `stop` raises
        `KeyboardInterrupt`, and leaves the request to be answered.
        """
        self.check_takes_work()
        # A pilot that runs answers at once, and a thousand tasks that submit must not each ask the batch system.
        doubted = self._host.monotonic() + _PROMPT_ANSWER_SECONDS

        def is_answered() -> bool:
            if self.state.pools:
                self._help_to_answer(self._host.monotonic() >= doubted)
            elif self.unanswered and not (self.job.has_pilot and self._host.monotonic() < doubted):
                self.close_if_abandoned()
                if not (self.state.pools or self.job.has_pilot):
                    lifecycle.answer_requests(self.journal, lambda: self.monitor.liveness.is_gone)
            if self.unanswered and stop.is_set():
                raise KeyboardInterrupt
            return not self.unanswered

        try:
            self._host.disk.make_directory(self.session.inbox)
            self.send(message)
            if not self._wait(is_answered, _ANSWER_SECONDS, 0.1):
                raise EnTKError(
                    f"{self._coordinator} has not answered for {duration(_ANSWER_SECONDS)}. The request stays with "
                    "the session, and is applied if that job goes on. Look at `ensemble status` before you repeat it."
                )
        except OSError as error:
            raise cannot_write(self.session, error) from None
        assert self._last_answer is not None, "it was the last to be sent"
        if self.state.pools and not isinstance(message, Join):
            self.pooled.settle()
        return self._last_answer

    def _help_to_answer(self, is_overdue: bool = True) -> None:
        """Has the requests to a session with pools answered, if no pilot does that."""
        role = self.state.role
        if self.state.ended is not None:
            lifecycle.answer_requests(self.journal)
        elif self.unanswered and (is_overdue or not (role and role.job)):
            self.pooled.attend()

    @property
    def _coordinator(self) -> str:
        role = self.state.role
        return (
            _name_of(self.state.jobs[role.job - 1])
            if role and role.job
            else "the session"
            if role
            else _name_of(self.job)
        )

    def await_a_known_job(self, stop: threading.Event) -> None:
        """Waits while the job is being submitted or is starting, so that its size is known. Raises `OSError`."""

        def is_known() -> bool:
            if self.state.pools:  # Its pools say what fits.
                self.close_if_abandoned()
                return True
            job = self.job
            if not (job.has_pilot and job.ready):
                self.close_if_abandoned()
            if stop.is_set():
                raise KeyboardInterrupt
            is_queued = job.handle is not None and job.handle.system != "local" and job.started is None
            is_settled = is_queued or job.ready is not None or job.ended is not None
            return self.state.ended is not None or (job is self.job and is_settled)

        self.check_takes_work()
        if not self._wait(is_known, _ANSWER_SECONDS, 0.1):
            raise Refused(
                f"{_name_of(self.job)} has not come up in {duration(_ANSWER_SECONDS)}. See {self.session.log}."
            )

    def has_a_job(self) -> bool:
        """Returns whether a job runs or is on its way, whoever attends to it."""
        self.monitor.ask()
        return self.state.ended is None and not self.monitor.is_abandoned()

    def close_if_abandoned(self) -> None:
        """Records the end of a dead job, and of its session if that is abandoned. Raises `OSError`."""
        if self.state.ended is None:
            self.monitor.poll()
        if self.state.ended is None and self.monitor.liveness.has_ended:
            lifecycle.close_dead_job(self.monitor, may_go_on=not self.monitor.is_abandoned())
            if (
                self.state.continues
                and self.monitor.liveness.is_gone
                and not liveness.has_live_client(self.session)
            ):
                # Work that is added is then checked against the job that will run it.
                lifecycle.go_on_in_a_successor(self.journal, self.job, of_any_size=True)

    def attend(self) -> bool:
        """Asks about the job if that is due, records its end if it has died, and submits the next when one may follow.

        Returns whether it has asked.
        """
        monitor = self.monitor
        if self.state.pools:
            try:
                return self.pooled.attend()
            except OSError:  # A full disk may be what ended the pilots.
                monitor.poll()
                if monitor.liveness.has_ended:
                    monitor.conclude()
                return False
        has_asked = monitor.poll()
        if self.state.ended is not None or not monitor.liveness.has_ended:
            return has_asked
        job = self.job
        try:
            self._give_back_a_lost_job(may_go_on=True)
            lifecycle.close_dead_job(monitor, may_go_on=True)
            if self.state.continues and monitor.liveness.is_gone:
                self._submit_next_job(job)
                if submission.own_request(self.journal):  # Not even its failure could be recorded.
                    monitor.conclude_for(_unrecorded_submission(self.session))
            elif self.state.continues and monitor.liveness.has_ended:
                self._await_clearing_up(job)
        except OSError:  # A full disk may be what ended the pilot.
            if monitor.liveness.has_ended:
                monitor.conclude()
        return has_asked

    @property
    def waits_for_room(self) -> bool:
        """Returns whether the site's limit on jobs has refused this client the next job, which it will try again."""
        return self.state.continues and self._next_try is not None and self._next_try[0] is self.job

    def _submit_next_job(self, last: Job) -> None:
        _, due, pause = self._next_try if self._next_try and self.waits_for_room else (last, 0.0, 0.5)
        if self.waits_for_room and self._host.monotonic() < due:
            lifecycle.answer_requests(self.journal)
            return
        lifecycle.submit_next_job(self.journal, last)
        pause = min(2 * pause, 4 * self.monitor.config.job.poll_seconds)
        self._next_try = last, self._host.monotonic() + pause, pause

    def await_the_pilot(self, stop: threading.Event) -> None:
        """Waits a little for the pilot of an ended session, which closes the journal before it clears up."""
        if self.state.pools:
            self.pooled.await_the_pilots(stop, _CLEAN_UP_SECONDS)
            return
        job, deadline, pause = self.job, self._host.monotonic() + _CLEAN_UP_SECONDS, 0.001
        files = self.session.job_files(job.directory)
        while job.started and not (files.has_finished() or self.monitor.liveness.has_ended):
            if self._host.wait(stop, pause := min(1.2 * pause, 0.01)) or self._host.monotonic() > deadline:
                return
            if pause == 0.01:  # It is not about to end, so it may have been killed.
                self.monitor.poll()
        successors.cancel_needless(self.session, self.state)

    def is_live(self) -> bool:
        """Returns whether a job runs or is on its way. Refuses if another client is following the session."""
        if not self.has_a_job():
            return False
        self._refuse_a_copy()
        if liveness.has_live_client(self.session) or not (self.state.pools or self.job.handle):
            raise has_another_client(self.session)
        return True

    def await_the_end(self, stop: threading.Event) -> None:
        """Waits until the batch system confirms that the last job is gone, and ends the session if nobody has."""
        if self.state.pools:
            try:
                if not self.pooled.await_the_end(stop, _RESUME_SECONDS):
                    raise has_another_client(self.session)
            except OSError as error:
                raise cannot_write(self.session, error) from None
            return
        job, deadline, pause = self.job, self._host.monotonic() + _RESUME_SECONDS, 0.02
        while True:
            self.journal.read_all()
            self.monitor.poll(at_once=True)
            if self.job is not job:
                raise has_another_client(self.session)
            with contextlib.suppress(OSError):
                self._give_back_a_lost_job(may_go_on=False)
            if self.monitor.liveness.is_gone:
                break
            if self._host.monotonic() > deadline:
                raise Refused(
                    f"{self.session.name}: there is no word that {_name_of(job)} has ended, and its tasks must not "
                    "run twice. Try again later, on the host where it was started."
                )
            pause = min(1.5 * pause, 5)
            if self._host.wait(stop, pause):
                raise KeyboardInterrupt
        try:
            lifecycle.close_dead_job(self.monitor, may_go_on=False)
        except OSError as error:
            raise cannot_write(self.session, error) from None
        if self.job is not job:
            raise has_another_client(self.session)

    def resume(
        self,
        records: Sequence[Record],
        config: Config,
        prepare: Callable[[], None],
        attached: bool = False,
        spares_updates: bool = False,
        joining: Join | None = None,
    ) -> None:
        """Commits the records that resume an ended session, calls `prepare`, and submits a job.

        Others' requests are refused as too late; with `spares_updates`, not those of a script. If this raises after
        the commit, the session has ended again. A job that is `joining` becomes the session's latest.
        """
        session, state, last = self.session, self.state, self.state.job
        # With pools, a session can be resumed and end again without a job. It has another coordinator then.
        revisions, role = state.revisions, state.role

        def decide() -> list[Record]:
            if self._is_own_turn():
                return []
            if (
                state.job is not last
                or state.ended is None
                or state.revisions != revisions
                or state.role is not role
            ):
                raise has_another_client(self.session)
            waiting = [] if spares_updates else requests.numbers_after(session, state.answered)
            others = ((sender, number) for sender, number in waiting if sender != self._sender)
            refusals = lifecycle.refusals(others, self._host.time())
            return [*refusals, *records, *_opening(self.journal, config, joining)]

        try:
            # Some ways of copying a session drop empty directories.
            self._host.disk.make_directory(session.inbox)
            stored_templates.store(session, records)
            if spares_updates:
                lifecycle.answer_requests(self.journal)
            with self.journal.summarized_afterwards():  # The job can start meanwhile.
                self.journal.commit(decide)
                self._submit_own_job(config, prepare, attached)
        except OSError as error:
            raise cannot_write(session, error) from None

    def _is_own_turn(self) -> bool:
        """Returns whether the journal says that this process is to start the session's next job or jobs."""
        if not self.state.pools:
            return submission.own_request(self.journal) is not None
        preparer = self.state.role and self.state.role.preparer
        return self.state.ended is None and bool(preparer and preparer.id == self._host.process_id())

    def replace_job(self, records: Sequence[Record], config: Config, prepare: Callable[[], None]) -> None:
        """Does as `resume`, with a job in place of the one that is queued. Raises `OSError`."""
        old, applied = self.job, self.state.applied

        def decide() -> list[Record]:
            if submission.own_request(self.journal):
                return []
            if self.state.applied != applied:
                raise has_another_client(self.session)
            end = JobEnded(
                self._host.time(), Cause("canceled", "a larger job has taken its place"), job=old.number
            )
            return [end, *records, submission.request(self.session, old.number + 1)]

        def withdraw() -> None:
            # Should it start all the same, its pilot finds it ended, and runs nothing.
            with contextlib.suppress(BatchError):
                if old.handle:
                    self._host.systems[old.handle.system].cancel(old.handle)
            prepare()

        self.journal.commit(decide)
        self._submit_own_job(config, withdraw, attached=False)

    def _submit_own_job(self, config: Config, prepare: Callable[[], None], attached: bool) -> None:
        """Submits the job that this client has just asked for, or else ends the session."""
        job = None if self.state.pools else self.job
        # The settings may be those of the first job, which were made before the session.
        config = replace(config, locations=self.session.locations or config.locations)
        try:
            requests.remove_answered(self.session, self.state.answered)
            prepare()
            self.session.write_config(config)
            self.monitor.config = config
            if job:
                submission.submit(self.journal, job, config.job, config.origin, attached)
            else:
                self.pooled.start()
        except BaseException as error:
            if job:
                submission.give_up(self.journal, job, error)
            else:
                self.pooled.give_up(error)
            raise

    def cancel_tasks(self, uids: Sequence[str], reason: str) -> bool:
        """Cancels these tasks, and returns whether that has been answered. Only a pilot that runs is waited for."""
        self._refuse_a_copy()
        try:
            self.send(Cancel(reason, tuple(uids)))
        except OSError as error:
            raise cannot_write(self.session, error) from None
        if not self.unanswered:
            return False

        def is_answered() -> bool:
            if self.state.pools:
                with contextlib.suppress(OSError):
                    self._help_to_answer()
                return not self.unanswered
            self.monitor.poll()
            with contextlib.suppress(OSError):
                lifecycle.close_dead_job(self.monitor, may_go_on=True)
                lifecycle.answer_requests(self.journal)
            return not self.unanswered

        return self._wait(is_answered, _PILOT_SECONDS, 0.2)

    def cancel(self, reason: str, hurry: Callable[[], bool] = lambda: False) -> None:
        """Cancels the session and its job.

        Returns when no process of the run is left, or as soon as the job has been told once `hurry()` is true.
        """
        self._refuse_a_copy()
        # The pilot ends its tasks in order and says why, which a signal from the batch system would cut short.
        with contextlib.suppress(OSError):
            self.send(Cancel(reason))
        # Before the job, whose end would release them.
        successors.cancel(self.session, self.state, successors.usable(self.session, self.state))
        job = None
        while not self.state.pools and self.job is not job:  # A job may have submitted its successor.
            job = self.job
            self._end_job(job, hurry)
            with contextlib.suppress(OSError):
                self._record_cancellation(job, Cause("canceled", reason))
            if self.state.ended is not None:
                break
        if self.state.pools:
            self.pooled.await_cancellation(Cause("canceled", reason), hurry)
        with contextlib.suppress(OSError):
            if self.unanswered:
                lifecycle.answer_requests(self.journal)
        successors.cancel_needless(self.session, self.state)

    def _end_job(self, job: Job, hurry: Callable[[], bool]) -> None:
        """Gives a job's pilot time to end by itself, and then has the batch system end the job."""
        monitor = self.monitor

        def is_gone() -> bool:
            monitor.poll(at_once=True)
            return monitor.liveness.is_gone or self.job is not job or hurry()

        self._wait(lambda: job.handle is not None or is_gone(), _BATCH_SECONDS, 0.2)
        if job.handle is None:
            return
        files = self.session.job_files(job.directory)
        if job.started:
            self._wait(lambda: files.has_exited() or hurry(), _PILOT_SECONDS, 0.1)
        try:
            if files.exit_status() is None:
                self._host.systems[job.handle.system].cancel(job.handle)
        except BatchError as error:
            raise EnTKError(
                f"job {job.handle.id} could not be canceled: {error}. Try `ensemble cancel` again."
            ) from None
        self._wait(is_gone, _BATCH_SECONDS if files.exit_status() is None else 5, 2)

    def _record_cancellation(self, job: Job, cause: Cause) -> None:
        state = self.state

        def decide() -> list[Record]:
            # A pilot that starts after all finds its job ended, and runs nothing.
            if self.job is not job or state.ended is not None or job.has_pilot or state.pools:
                return []
            now = self._host.time()
            answers = lifecycle.with_session_canceled(requests.after(self.session, state.answered), now)
            return [*answers, *queries.ended_early(state, now, cause, 0)]

        if self.journal.reader.missing:  # No end is believed meanwhile, and that can outlast the wait for it.
            self.journal.read_all()
            self.monitor.poll(at_once=True)
        if job.has_pilot:
            lifecycle.close_dead_job(self.monitor, may_go_on=False, cause=cause)
        if self.journal.commit(decide):
            requests.remove_answered(self.session, state.answered)

    def _give_back_a_lost_job(self, may_go_on: bool) -> None:
        """Cancels a job that would hold nodes in vain: it has lost its pilot's node, or the site has requeued it."""
        job, (status, is_gone) = self.job, self.monitor.liveness
        is_in_vain = status and (status.is_requeued or (status.has_lost_its_script and not is_gone))
        if self._given_back is job or not (job.handle and is_in_vain):
            return
        try:
            # First, or its cause would be this cancellation.
            lifecycle.close_dead_job(self.monitor, may_go_on)
        finally:
            with contextlib.suppress(BatchError):
                self._host.systems[job.handle.system].cancel(job.handle)
                self._given_back = job

    def _await_clearing_up(self, job: Job) -> None:
        """Ends the session if the batch system holds on to its dead job for too long."""
        now = self._host.monotonic()
        if self._dead_since is None or self._dead_since[0] != job.number:
            self._dead_since = job.number, now
        elif now > self._dead_since[1] + _CLEAR_UP_SECONDS:
            message = (
                f"there is no word that {_name_of(job)} has left the batch system, so the next job was not submitted. "
                "Once it has, `ensemble resume` continues the session"
            )
            lifecycle.close_dead_job(self.monitor, may_go_on=False, cause=Cause("pilot", message))

    def _wait(self, condition: Callable[[], bool], seconds: float, longest_pause: float) -> bool:
        """Reads the journal until the condition holds or the time is up, and returns whether it holds."""
        deadline, pause = self._host.monotonic() + seconds, 0.01
        while True:
            self.read()
            if condition():
                return True
            if self._host.monotonic() > deadline:
                return False
            pause = min(1.5 * pause, longest_pause)
            self._host.sleep(pause)

    def _note(self, record: Record) -> None:
        if type(record) is RequestAnswered and record.sender == self._sender:
            self.unanswered.popleft()
            self._last_answer = record

    def check_takes_work(self) -> None:
        """Refuses a session whose job could not take a request for work. One that has ended can get another job."""
        if self.journal.reader.is_format_1:
            self.close_if_abandoned()
        if self.state.ended is not None:
            return
        self._refuse_a_copy()
        if self.journal.reader.is_format_1:
            raise Refused(
                f"the job of {self.session.name} runs an earlier release of Ensemble, which takes no more work. "
                "Wait for its end, or cancel it."
            )

    def _refuse_a_copy(self) -> None:
        if self.state.jobs and (original := liveness.original_of_copy(self.session, self.job)):
            raise Refused(
                f"{self.session.directory} is a copy of {original}, and {_name_of(self.job)} works for that one. "
                "Cancel the original, or wait for its end; after that the copy can be resumed."
            )


def _opening(journal: SessionJournal, config: Config, joining: Join | None = None) -> list[Record]:
    """Returns the records by which this process takes it upon itself to start a session's next job, or its pools."""
    session, state, host = journal.session, journal.state, journal.session.host
    number, now = len(state.jobs) + 1, host.time()
    if (pools := joining.pools if joining else config.pools) is None:
        return [*([PoolsDefined(now)] if state.pools else []), submission.request(session, number)]
    found: list[Record] = [PoolsDefined(now, pools), CoordinatorMoved(now, preparer=host.this_process())]
    if joining:
        found.append(requested := joining.request(now, number, str(session.directory)))
        host.disk.make_directory(session.directory / requested.directory)
    return found


def _name_of(job: Job) -> str:
    handle = job.handle
    return (
        phrases.job(handle)
        if handle and handle.system != "local"
        else f"the pilot {handle.id if handle else ''}"
    )


def _unrecorded_submission(session: Session) -> Cause:
    message = f"the next job could not be submitted, since {session.directory} cannot be written to"
    return Cause("pilot", f"{message}. Free some space, then resume the session")


def has_another_client(session: Session) -> AnotherClient:
    inspect, cancel = (phrases.command(name, session) for name in ("inspect", "cancel"))
    return AnotherClient(
        f"{session.name} is running, and another client attends to it. "
        f"Look at it with `{inspect}`, or end it with `{cancel}`."
    )


def cannot_write(session: Session, error: OSError) -> Refused:
    return Refused(f"cannot write to {session.directory}: {error.strerror}. Free some space first.")
