"""The pilot's loop: gathers events, gives them to the core, and carries out what it answers."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ensemble.batch import tasks
from ensemble.batch.base import Allocation
from ensemble.exceptions import Refused
from ensemble.journal.file import JournalWriter
from ensemble.journal.records import CallbackDue, Cause, PilotStarted, Record
from ensemble.journal.state import SessionState
from ensemble.pilot import causes, events
from ensemble.pilot.core import Core
from ensemble.pilot.helpers import Helpers
from ensemble.pilot.hub import HEAD, Hub
from ensemble.pilot.inbox import Inbox
from ensemble.pilot.policy import Policy
from ensemble.pilot.porter import Porter
from ensemble.pilot.startup import Ready, Startup
from ensemble.session.config import closing_seconds
from ensemble.session.directory import Epoch, Session
from ensemble.worker import protocol
from ensemble.worker.processes import GRACE_SECONDS
from launch_methods import mps, report
from launch_methods.base import LaunchMethod
from launch_methods.launch import render_launch

_INBOX_SECONDS = 0.5
_SYNC_SECONDS = 10
# A batch system that ends a job signals all its processes at once. A task or a worker that dies of that
# has not failed, so such news is held back until the pilot's own signal has had time to arrive.
_SIGNAL_RACE_SECONDS = 1.0
_WALLTIME_MARGIN_SECONDS = 30
_log = logging.getLogger(__name__)


class _Attempt(NamedTuple):
    start: events.StartTask
    method: LaunchMethod
    worker: str


class Controller:
    def __init__(
        self,
        session: Session,
        epoch: Epoch,
        state: SessionState,
        journal: JournalWriter,
        allocation: Allocation,
    ) -> None:
        self._session, self._epoch, self._journal, self._allocation = session, epoch, journal, allocation
        self._config = config = session.config()
        self._local = config.job.system == "local"
        own_limit = time.time() + 60 * config.job.minutes if config.job.minutes else None
        self._deadline = allocation.deadline or own_limit
        if self._deadline and not self._local:
            self._deadline -= closing_seconds(self._deadline - time.time())
        self._variables = tasks.session_variables(
            config.sid or session.name, str(session.directory), config.resource, self._deadline
        )
        self._variables |= mps.variables(session.name) if config.mps else {}
        self._core = Core(state, Policy(config.on_failure, config.idle_seconds, config.max_allocations))
        self._porter = Porter(session, config.origin, self._post)
        self._inbox = Inbox(session)
        self._hub = Hub(list(allocation.nodes), self._on_ended, self._on_worker_lost)
        self._helpers = Helpers()
        self._ready: Ready | None = None
        self._attempts: dict[str, _Attempt] = {}
        self._events: list[events.Event] = []
        self._wake = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._answer_due = asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGALRM):
            loop.add_signal_handler(number, self._on_signal, number)
        if self._deadline:
            loop.call_later(self._deadline - time.time(), self._on_signal, signal.SIGALRM)
        started = PilotStarted(time.time(), self._epoch.number, socket.gethostname(), self._deadline)
        self._core.state.apply(started)
        self._journal.append([started])
        # Before the first task can start: the user may have canceled while the job was being started.
        self._post(*self._inbox.news())
        work = (self._decide(), self._start_up(), self._listen(), self._sync())
        jobs = [asyncio.create_task(job) for job in work]
        try:
            while not jobs[0].done():
                await asyncio.wait(
                    [job for job in jobs if not job.done()], return_when=asyncio.FIRST_COMPLETED
                )
                for job in filter(asyncio.Task.done, jobs):
                    job.result()  # A fault in any of them must end the pilot, not leave it waiting.
        finally:
            for job in jobs:
                job.cancel()
            self._hub.close()
            await asyncio.sleep(0)  # The sockets close in the loop's next round.
            self._epoch.contact.unlink(missing_ok=True)
            self._helpers.end_all(patient=self._ready is not None)

    async def _decide(self) -> None:
        loop = asyncio.get_running_loop()
        while self._core.state.ended is None:
            await self._wake.wait()
            self._wake.clear()
            batch, self._events = self._events, []
            self._perform(self._core.step(time.time(), batch))
            if self._timer:
                self._timer.cancel()
            if (due := self._core.next_timer) is not None:
                self._timer = loop.call_later(due - time.time(), self._wake.set)
        self._journal.sync()

    async def _start_up(self) -> None:
        startup = Startup(self._session, self._epoch, self._config, self._hub, self._helpers)
        try:
            self._ready = await startup.run(self._allocation, self._core.state)
        except Refused as error:
            failure = events.StopRequested(Cause("pilot", f"the pilot could not start: {error}"))
            self._after_any_signal(lambda: self._post(failure))
        else:
            _log.info(
                "ready, with nodes: %d, launch method: %s",
                len(self._ready.site.nodes),
                self._ready.method.name,
            )
            self._post(*self._ready.events)

    async def _listen(self) -> None:
        pause = _INBOX_SECONDS
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._answer_due.wait(), pause)
            # Most callbacks return at once, and a pipeline stands still until the answer is read.
            eager = self._answer_due.is_set()
            pause = 0.003 if eager else min(1.3 * pause, 0.1 if self._core.awaits_client else _INBOX_SECONDS)
            self._answer_due.clear()
            if news := self._inbox.news():
                self._post(*news)

    async def _sync(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            await asyncio.to_thread(self._journal.sync)

    def _post(self, *news: events.Event) -> None:
        self._events += news
        self._wake.set()

    def _perform(self, actions: list[events.Action]) -> None:
        self._journal.append([action for action in actions if isinstance(action, Record)])
        messages: dict[str, list[protocol.Start | protocol.Stop]] = defaultdict(list)
        for action in actions:
            if isinstance(action, events.StartTask):
                worker, start = self._prepare(action)
                messages[worker].append(start)
            elif isinstance(action, events.StageFiles):
                self._porter.carry(action)
            elif isinstance(action, CallbackDue):
                self._answer_due.set()
            elif isinstance(action, events.StopTask) and action.uid in self._porter:
                self._porter.stop(action.uid)
            elif isinstance(action, events.StopTask) and (attempt := self._attempts.get(action.uid)):
                messages[attempt.worker].append(protocol.Stop(op="stop", id=action.uid))
                # A process that is stuck in the kernel, as on a dead file system, never ends.
                asyncio.get_running_loop().call_later(
                    3 * GRACE_SECONDS, self._give_up, attempt, "it would not end"
                )
        for worker, batch in messages.items():
            self._hub.send(worker, batch)

    def _prepare(self, action: events.StartTask) -> tuple[str, protocol.Start]:
        assert self._ready is not None, "the core starts tasks only after the nodes have joined"
        task, layout = action
        site = self._ready.site
        method, node = tasks.route(task, layout, self._ready.method, self._local or len(self._hub.probes) > 1)
        if self._ready.caveat and task.spec.shape.launched:
            self._post(events.Noticed("launcher", self._ready.caveat))
        worker = HEAD if node is None or self._local else node
        request = tasks.request(task, layout, site, self._variables)
        launch = render_launch(method, request, site)
        self._attempts[task.spec.uid] = _Attempt(action, method, worker)
        return worker, protocol.Start(
            op="start",
            id=task.spec.uid,
            sandbox=request.sandbox,
            files=dict(launch.files),
            argv=list(launch.argv),
            stdout=task.stdout(site.shared),
            stderr=task.stderr(site.shared),
            report=request.file(report.SUFFIX),
            attempt=task.attempts,
        )

    def _on_ended(self, ended: protocol.Ended) -> None:
        if (attempt := self._attempts.pop(ended["id"], None)) is None:
            return
        news = causes.interpret(ended, *attempt.start, attempt.method)
        if self._config.rehearsal:  # No rank is on its node.
            news = [
                each for each in news if not (isinstance(each, events.Noticed) and each.topic == "misplaced")
            ]
        exited = news[-1]
        assert isinstance(exited, events.TaskExited)
        if exited.cause and (
            exited.cause.kind == "launcher" or exited.exit_code in (130, 137, 140, 142, 143)
        ):
            self._after_any_signal(lambda: self._post(*news))
        else:
            self._post(*news)

    def _on_worker_lost(self, worker: str) -> None:
        def tell() -> None:
            if worker == HEAD:
                self._post(
                    events.StopRequested(
                        Cause("pilot", f"the pilot's own worker died; see {self._session.log}")
                    )
                )
            else:
                self._post(events.NodeLost(worker))
            for attempt in list(self._attempts.values()):
                if attempt.worker == worker:
                    self._give_up(attempt, "its worker was lost")

        _log.warning("lost the worker on %s", worker or "this host")
        self._after_any_signal(tell)

    def _give_up(self, attempt: _Attempt, why: str) -> None:
        uid = attempt.start.task.spec.uid
        if self._attempts.get(uid) is attempt:
            del self._attempts[uid]
            self._post(events.TaskExited(uid, None, Cause("node_lost", why, node=attempt.worker or None)))

    def _after_any_signal(self, tell: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_later(0.05 if self._local else _SIGNAL_RACE_SECONDS, tell)

    def _on_signal(self, number: signal.Signals) -> None:
        _log.warning("got %s", number.name)
        late = self._deadline is not None and time.time() > self._deadline - _WALLTIME_MARGIN_SECONDS
        if late or number in (signal.SIGUSR2, signal.SIGALRM):
            cause = Cause("walltime", "the job reached its walltime; ask for a longer one, or for more nodes")
        else:
            cause = Cause("canceled", f"the job was canceled: the pilot got {number.name}")
        self._post(events.StopRequested(cause))
