"""Follows what the batch system does to the pilot's own job: it may change its limit, suspend it, or end it."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable
from functools import partial

from ensemble.batch.base import OwnJob, Preemption
from ensemble.model.cause import Cause
from ensemble.model.job import JobRequest, closing_seconds
from ensemble.pilot import signals
from ensemble.pilot.clock import TICK_SECONDS, Standstill, StandstillMeter
from ensemble.pilot.core import events
from ensemble.session.host import Host
from ensemble.worker.protocol import GRACE_SECONDS

_SHORTEST_SUSPENSION = 1.0
_SHORTEST_POLL_SECONDS = 1.0
_SUSPENDED_POLL_SECONDS = 5.0
_SIGNAL_SECONDS = 1.0
"""How long the batch system gets to signal the rest of the job, once its signal may have reached a part."""
_ANSWER_SECONDS = 5.0
_ANSWER_SECONDS_AT_THE_DEADLINE = 1.5
"""What is left of the `closing_seconds` of the shortest job, when its tasks have taken all their time to end."""
_ANSWER_SECONDS_PAST_THE_END = 60.0
_CLOSING_SECONDS = 3.0
"""What the pilot needs for itself, between the end of a preempted job's tasks and its own KILL."""
_log = logging.getLogger(__name__)


class JobWatch:
    """Asks the batch system about the job every `poll_seconds`, and before the pilot acts on what it knew.

    It tells the core of the deadline, of suspensions and standstills, and of the job's end. All times are by the
    clock of the `host`.
    """

    def __init__(
        self,
        host: Host,
        request: JobRequest,
        end: float | None,
        deadline: float | None,
        post: Callable[..., None],
        explain_end: Callable[[], Cause],
        preemption: Preemption | None = None,
    ) -> None:
        """`end` is when the batch system will end the job. `explain_end` says why it does, where it is silent."""
        self._system, self._now = host.systems[request.system], host.time
        self._post, self._explain_end = post, explain_end
        self._standstills = StandstillMeter(self._now())
        self._is_local = request.system == "local"
        self._poll_seconds = max(request.poll_seconds, _SHORTEST_POLL_SECONDS)
        self._started = self._continued = self._now()
        self._end, self._preemption = end, preemption
        self.is_preempted = False
        """Whether the job is in the grace time of a preemption, or past that."""
        self.on_preempted: Callable[[float], None] = lambda _: None
        """Is called as that begins, with the seconds that tasks can have for stopping after the deadline."""
        self.deadline = deadline
        """When the pilot will stop the tasks."""
        self.is_suspended = False
        """Whether the job is suspended although the pilot runs, as it does on a login node under `salloc`."""
        self.standstill = Standstill(self._started, self._started)
        """The latest one that was long enough for a suspension."""
        self._unexplained: Standstill | None = None
        self._suspension_mark = ""
        self._is_at_the_deadline = self._has_ended = False
        self._answer_wanted = asyncio.Event()
        self._waiting: list[Callable[[], None]] = []

    async def run(self) -> None:
        # Not through the loop, so that it is known before the standstill is noticed.
        signal.signal(signal.SIGCONT, self._on_continue)
        await asyncio.gather(self._keep_ticking(), self._keep_asking())

    def standstill_events(self) -> list[events.Event]:
        """Returns what the core has to hear before its next step, if the pilot has just stood still."""
        if (standstill := self._standstills.tick(self._now(), self.is_suspended)) is None:
            return []
        if standstill.seconds >= _SHORTEST_SUSPENSION:
            self.standstill = standstill
            self._unexplained = max(standstill, self._unexplained or standstill, key=lambda s: s.seconds)
            self._answer_wanted.set()
        return [events.StoodStill(standstill.seconds)]

    def has_just_stood_still(self, seconds: float) -> bool:
        """Returns whether the pilot has stood still for so long, and what it hears now may have come of that."""
        is_recent = self._now() < self.standstill.until + 2 * (_SIGNAL_SECONDS + _ANSWER_SECONDS)
        return is_recent and self.standstill.seconds >= seconds

    def ask_now(self) -> None:
        self._answer_wanted.set()

    def after_answer(self, act: Callable[[], None]) -> None:
        """Calls `act` when the batch system has been asked anew, and what it has said has been posted."""
        self._after_answer(_ANSWER_SECONDS, act)

    def read_deadline(self) -> None:
        """Answers the core's `ReadDeadline`."""
        self.after_answer(lambda: self._post(events.DeadlineRead()))

    def hold(self, tell: Callable[..., None], *arguments: object) -> None:
        """Holds bad news back until it is known whether the job is ending, since what dies of that has not failed.

        A batch system notes a job's end before it sends a signal, so an answer from after the news settles it. A
        bare signal, as from `scancel --signal`, is noted nowhere, and gets a moment to reach the workers.
        """
        act = partial(tell, *arguments)
        seconds = 0.05 if self._is_local else _SIGNAL_SECONDS
        asyncio.get_running_loop().call_later(seconds, self._after_answer, _ANSWER_SECONDS, act)

    def _after_answer(self, patience: float, act: Callable[[], None]) -> None:
        """Calls `act` once: when a question that is yet to be asked has been answered, or after so many seconds."""
        pending = [act]

        def once() -> None:
            if pending:
                pending.pop()()

        asyncio.get_running_loop().call_later(patience, once)
        self._waiting.append(once)
        self._answer_wanted.set()

    def _on_continue(self, *_: object) -> None:
        self._continued = self._now()

    async def _keep_ticking(self) -> None:
        while True:
            if news := self.standstill_events():
                self._post(*news)
            now = self._now()
            is_late = self.deadline and now >= self.deadline
            if is_late and self.is_preempted and not self._is_at_the_deadline:  # Nothing can move this one.
                self._is_at_the_deadline = True
                self._post(events.StopRequested(signals.PREEMPTED))
            elif is_late and not (self._is_at_the_deadline or self.is_suspended):
                self._is_at_the_deadline = True
                # A job that outlives its end has been suspended, and has no time for closing to lose.
                is_past = self._end is not None and now > self._end
                patience = _ANSWER_SECONDS_PAST_THE_END if is_past else _ANSWER_SECONDS_AT_THE_DEADLINE
                self._after_answer(patience, partial(self._stop_if_late, self.standstill))
            await asyncio.sleep(TICK_SECONDS)

    def _stop_if_late(self, standstill_before: Standstill) -> None:
        self._post(*self.standstill_events())
        is_late = self.deadline is not None and self._now() >= self.deadline and not self.is_suspended
        if is_late and self.standstill is standstill_before:
            self._post(events.StopRequested(signals.LOCAL_WALLTIME if self._is_local else signals.WALLTIME))
        else:
            self._is_at_the_deadline = False

    async def _keep_asking(self) -> None:
        while True:
            pause = (
                min(self._poll_seconds, _SUSPENDED_POLL_SECONDS) if self.is_suspended else self._poll_seconds
            )
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answer_wanted.wait(), pause)
            self._answer_wanted.clear()
            waiting, self._waiting = self._waiting, []
            standstill, self._unexplained = self._unexplained, None
            if self._is_local:
                self._take_local(standstill)
            elif answer := await self._ask():
                self._take(answer, standstill)
            else:
                self._unexplained = self._unexplained or standstill
            for act in waiting:
                act()
            if not self._is_local:  # Hundreds of tasks can die in a second, and sites ask for few questions.
                await asyncio.sleep(_SHORTEST_POLL_SECONDS)

    async def _ask(self) -> OwnJob | None:
        if self._has_ended:
            return None
        try:
            return await asyncio.to_thread(self._system.own_job, self._now())
        except RuntimeError:  # No thread is to be had under the process limit.
            return None

    def _take_local(self, standstill: Standstill | None) -> None:
        """Counts it as a suspension if the pilot was stopped by a signal. The walltime is the pilot's own to move."""
        if standstill and self._was_stopped_in(standstill):
            self._post(events.Suspended(standstill.since), events.Continued(standstill.until))
            self._move_deadline(self.deadline and self.deadline + standstill.seconds)

    def _take(self, answer: OwnJob, standstill: Standstill | None) -> None:
        if answer.ending == "preempted" and self._takes_notice(answer):
            return
        if answer.ending:
            self._has_ended = True
            self._post(events.StopRequested(self._cause_of(answer)))
            return
        self._note_suspension(answer, standstill)
        if answer.is_suspended:
            return  # Its end moves when it goes on.
        if answer.end is None or self._end is None:
            has_moved = answer.end != self._end
        else:
            has_moved = abs(answer.end - self._end) > answer.precision
        if has_moved:
            self._end = answer.end
            self._move_deadline(self._deadline_for(answer.end))

    def _takes_notice(self, answer: OwnJob) -> bool:
        """Moves the deadline to the end of the time that a preempted job has. Returns False if it has none left.

        That is its grace time. Without one it is the time until KILL, where TERM spares the pilot and the launchers.
        """
        if self.is_preempted:
            return answer.has_grace
        end, preemption = answer.end, self._preemption
        if end is None or preemption is None or (preemption.signals_all and not answer.has_grace):
            return False
        kill = end + preemption.kill_seconds
        stop = end if answer.has_grace else kill - _CLOSING_SECONDS - GRACE_SECONDS
        deadline = min(stop, kill - _CLOSING_SECONDS, self.deadline or stop)
        # Nothing more can be done to a job that is being ended, so there is nothing to ask.
        self.is_preempted, self._has_ended = True, not answer.has_grace
        _log.warning("the job is preempted")
        self._move_deadline(deadline)
        self._post(events.Preempted(signals.PREEMPTED))
        self.on_preempted(kill - _CLOSING_SECONDS - deadline)
        return True

    def _note_suspension(self, answer: OwnJob, standstill: Standstill | None) -> None:
        if answer.suspension_mark is None:
            has_been_suspended = standstill is not None and self._was_stopped_in(standstill)
        else:
            has_been_suspended = answer.suspension_mark != self._suspension_mark
            self._suspension_mark = answer.suspension_mark
        if answer.is_suspended != self.is_suspended:
            self.is_suspended = answer.is_suspended
            self._post((events.Suspended if answer.is_suspended else events.Continued)(self._now()))
        elif has_been_suspended and standstill and not answer.is_suspended:
            self._post(events.Suspended(standstill.since), events.Continued(standstill.until))

    def _was_stopped_in(self, standstill: Standstill) -> bool:
        return self._continued > standstill.since

    def _cause_of(self, answer: OwnJob) -> Cause:
        if answer.ending == "walltime":
            return signals.WALLTIME
        # What ends a job within its grace time is not the preemption.
        is_early = self.is_preempted and self.deadline is not None and self._now() < self.deadline
        if answer.ending == "preempted" and not is_early:
            return signals.PREEMPTED
        return self._explain_end()

    def _move_deadline(self, deadline: float | None) -> None:
        if deadline != self.deadline:
            _log.info("the deadline is %s", f"in {deadline - self._now():.0f} s" if deadline else "gone")
            self.deadline = deadline
            self._post(events.DeadlineMoved(deadline))

    def _deadline_for(self, end: float | None) -> float | None:
        if not end or self._is_local:
            return end or None
        return end - closing_seconds(end - self._started)
