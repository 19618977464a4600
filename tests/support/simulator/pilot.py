"""Plays a pilot's loop. Its start and end, its journal, its inbox and its core are the product's own."""

import math

from greenlet import getcurrent

from ensemble.coordinator.core.policy import Policy
from ensemble.journal.writer import Superseded
from ensemble.model.attempt import AttemptEnd
from ensemble.model.states import RUNNING, WAITING
from ensemble.pilot import main, signals
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.pooled import PooledCore
from ensemble.pilot.journal_keeper import COMMIT_SECONDS, HandOverFailed
from ensemble.scheduler.rules import Rules
from ensemble.session import replaced, successors
from ensemble.session.config import closing_seconds
from ensemble.session.directory import Session
from ensemble.worker import protocol
from tests.support.simulator import chain_checks
from tests.support.simulator.core_checks import CoreChecks
from tests.support.simulator.driver import CoreDriver
from tests.support.simulator.inbox import CheckedInbox
from tests.support.simulator.link_threads import LinkThreads
from tests.support.simulator.pools import NODES
from tests.support.simulator.random_workers import LOST, RandomWorkers

_LONGEST_POLL_SECONDS = 30
_NEVER = 1e9
_WORKERS_PATIENCE = 42
"""The seconds of a pilot's silence after which workers end their tasks, with the default node time-out."""
_WATCHDOGS_PATIENCE = 72
"""Those after which a worker reports the pilot as lost, and cancels the job."""


class InjectedError(Exception):
    """Stands for a bug in the pilot's loop."""


class Pilot:
    """Is the pilot of one batch job. It has the real one's threads: the loop, one that commits, and its link's."""

    def __init__(self, world, job, node):
        self._world, self._timeline, self.job = world, world.timeline, job
        self.host = world.start_process("pilot", node, self._main, job.handle)
        self.process = self.host.process
        self.workers = RandomWorkers(world, job, self._wake)
        self.process.on_exit.append(self.workers.disconnect)
        self.exit_status = 137
        self.number = None
        """That of its job, once it has started. A successor has none until it takes over."""
        self._first_limit = job.limit
        self.is_in_its_loop = self.is_given_up = self.has_returned = False
        self._left_its_loop = None
        self.process.on_exit.append(self._leave_the_loop)
        self._suspended_until = 0
        self._news, self._standstill = [], 0
        self._inbox_due, self._inbox_pause = 0, 0.5
        self._has_lost_the_workers = self._is_committing = False
        self._committer = self._error = self._link_threads = None

    @property
    def is_suspended(self):
        return self._timeline.now < self._suspended_until

    @property
    def is_over(self):
        """Returns whether it has run its last task."""
        return self._left_its_loop is not None

    def node_seconds(self, at_most=False):
        """Returns what its job has cost while it was at work, without suspensions; or what that can come to."""
        job = self.job
        end = self._first_limit if at_most else self._left_its_loop or self.workers.timeline.now
        end = min(end, self._first_limit, job.limit if job.is_preempted else end)
        return sum(min(end, self.workers.released.get(node, end)) - job.started for node in job.nodes)

    def wake_link(self, has_duties):
        """Ends the pause of a pilot with a link, since there is something new for it to find."""
        if self._link_threads:
            self._link_threads.wake(has_duties)
            if self.is_over:
                self.process.threads[0].wake()

    def on_inbox_changed(self):
        self._inbox_due, self._inbox_pause = self._timeline.now + self._world.random.choice([0, 0.3]), 0.5
        self._wake()

    def on_signal(self, cause):
        """Takes the batch system's TERM, which reaches the tasks before the pilot knows of it."""
        self.workers.disconnect()
        if not (self.is_in_its_loop or self._link_threads):  # One that departs ignores the signal.
            self.process.end()
        self._timeline.after(self._world.random.random(), self._lose_the_workers, cause)

    def on_notice(self, cause):
        self._post(events.Preempted(cause))

    def suspend(self, seconds):
        """Stops all processes of the job for a while, as `scontrol suspend` does."""
        now = self._timeline.now
        self._suspended_until = self.process.frozen_until = now + seconds
        self.workers.timeline.suspend(seconds)
        self.job.set_limit(self.job.limit + seconds)
        self._standstill += seconds
        self._post(events.Suspended(self.host.time()), events.Continued(self.host.time() + seconds))

    def freeze(self, seconds):
        """Stops the pilot alone. If that lasts, the workers end their tasks, and then the job."""
        self.process.frozen_until = self._timeline.now + seconds
        self._standstill += seconds
        if seconds > _WORKERS_PATIENCE:
            self._timeline.after(_WORKERS_PATIENCE, self._lose_the_workers, signals.PILOT_GIVEN_UP)
        if seconds > _WATCHDOGS_PATIENCE:
            self.is_given_up = True
            self._world.truth.forgive_uncommitted(self.process.node)
            self._timeline.after(_WATCHDOGS_PATIENCE, self.job.give_up_the_pilot)

    def _main(self, host):
        job = successors.named(str(self.job.number)) or self.job.number
        self.exit_status = main.run_job(Session(self._world.directory, host), job, self._control)
        self.has_returned = True
        chain_checks.after_pilot(self._world, self)
        self._world.truth.pools.on_departure(self)

    def _control(self, journal, keeper, allocation):
        """Stands for `Controller.run`."""
        self.number = keeper.state.job.number
        self._world.truth.on_pilot_started(self)
        try:
            self._begin(journal, keeper, allocation)
            while not self._driver.core.has_ended:
                self._world.step("loop", is_critical=True)
                self._await_news()
                self._step()
            self._stop_committing()
            keeper.finish()
            if keeper.is_whole and not keeper.link:
                self._world.truth.check_state(journal.state, journal.reader.position, "the pilot's state")
        except (InjectedError, HandOverFailed, Superseded) as error:
            if isinstance(error, Superseded) and not self.is_given_up:
                self._world.fail("the session was taken from a pilot that was alive")
            self._stop_committing()
            raise
        except Exception as error:  # `run_job` would put it into the journal, as the pilot's own fault.
            self._world.fail(f"{type(error).__name__}: {error}")
        finally:
            self._leave_the_loop()
            self.workers.disconnect()
            if self._link_threads and self.process.is_alive:
                self._link_threads.stop()
        if link := keeper.link:
            self._world.truth.check_state(link.journal.state, link.journal.reader.position, "a link's state")

    def _leave_the_loop(self):
        self.is_in_its_loop = False
        self._left_its_loop = self._left_its_loop or self.workers.timeline.now

    def _begin(self, journal, keeper, allocation):
        config, state = journal.session.config(), keeper.state
        self._keeper, self._state, self._session = keeper, state, journal.session
        self._limit, self._deadline = self._first_limit, state.deadline
        self._inbox = CheckedInbox(self._world, journal.session, state.answered, config.ends_with_client)
        policy = Policy(
            config.on_failure,
            config.idle_seconds,
            config.max_allocations,
            deadline_can_move=True,
            max_failures=config.max_failures,
        )
        self._driver = CoreDriver(
            state,
            keeper.link.policy if keeper.link else policy,
            self._write,
            self._perform,
            PooledCore if keeper.link else PilotCore,
        )
        self._checks = CoreChecks(self._driver.core, self.workers, is_pooled=bool(keeper.link))
        self._committer = self.process.start_thread(self._keep_committing)
        self.is_in_its_loop = True
        self._read_inbox()
        self._follow_the_session()
        nodes = dict.fromkeys(allocation.nodes, NODES[self.job.request.queue])
        self._post(events.NodesJoined(nodes, Rules(), own_node=self.process.node.name))

    def _follow_the_session(self):
        if link := self._keeper.link:
            self._link_threads = LinkThreads(self._world, self.process, link, self._post)

    def _hand_over(self):
        self._world.faults.note("hand-over")
        self._await_commit()
        self._is_committing = True
        try:
            link = self._keeper.hand_over()
        finally:
            self._is_committing = False
        PooledCore.continuing(self._driver.core, link.policy)
        self._checks.is_pooled = True
        self._follow_the_session()

    def _post(self, *news):
        self._news += news
        self._wake()

    def _wake(self):
        if self.is_in_its_loop:
            self.process.threads[0].wake()

    def _lose_the_workers(self, cause):
        self.workers.disconnect()
        self._post(events.StopRequested(signals.PILOT_GIVEN_UP if self.is_given_up else cause))
        self.workers.timeline.after(protocol.GRACE_SECONDS, self._give_up_the_attempts)

    def _give_up_the_attempts(self):
        self._has_lost_the_workers = True
        self._post(events.StopRequested(signals.PILOT_GIVEN_UP))

    def _await_news(self):
        while True:
            if self._timeline.now >= self._inbox_due:
                self._read_inbox()
            self._watch_the_limit()
            self._news += self.workers.take_news()
            if self._error:
                raise self._error
            timer = self._driver.core.next_timer
            due = min(math.inf if timer is None else timer, self._deadline) - self.host.time()
            if self._news or due <= 0:
                return
            self.process.threads[0].wait(min(due + 1e-6, self._inbox_due - self._timeline.now))

    def _read_inbox(self):
        self._inbox_due = self._timeline.now + self._inbox_pause
        self._inbox_pause = min(4 * self._inbox_pause, _LONGEST_POLL_SECONDS)
        if self._keeper.link:
            self._inbox_due = self._timeline.now + _NEVER
        elif news := self._inbox.news():
            self._post(*news)

    def _watch_the_limit(self):
        if (limit := self.job.limit) != self._limit:
            self._limit = limit
            self._deadline = self.host.time() + limit - self._timeline.now - closing_seconds(0)
            self._news.append(events.DeadlineMoved(self._deadline))
        if self.host.time() >= self._deadline:
            self._world.faults.note("walltime")
            self._news.append(events.StopRequested(signals.WALLTIME))
            self._deadline = math.inf

    def _step(self):
        faults, checks = self._world.faults, self._checks
        if faults.happens("error in the pilot"):
            raise InjectedError
        news, self._news = self._news, []
        if self._standstill:
            news.insert(0, events.StoodStill(self._standstill))
            self._standstill = 0
        if faults.happens("repeated event"):
            news += checks.repeatable(news, self._world.random)
        self._world.log("step", news)
        checks.after_step(self.host.time(), news, self._driver.step(self.host.time(), news))
        if any(each.rest.state == WAITING for each in self._state.rests()) and checks.under_way:
            faults.note("copy that is held back")
        if any(self._state.packed_uids()):
            faults.note("packed copy")
        if self._has_lost_the_workers:
            for uid in checks.under_way:
                is_running = self._state.tasks[uid].state == RUNNING
                self._news.append(events.TaskExited(uid, LOST) if is_running else events.TaskReturned(uid))
        if not self._news:
            checks.check_not_stuck()

    def _write(self, records):
        keeper = self._keeper
        if not records:
            return
        was_whole, was_writable = keeper.is_whole, keeper.problem is None
        is_awaited = keeper.append(records)
        if keeper.problem is None and not self.is_given_up:
            self._world.truth.on_written(self, records)
        elif keeper.problem and was_writable:
            self._post(events.StopRequested(keeper.problem))
        if self._committer and (is_awaited or was_whole):
            self._committer.wake(0 if is_awaited else COMMIT_SECONDS * self._world.random.random())

    def _perform(self, actions):
        problem = self._keeper.problem
        for action in actions:
            if isinstance(action, events.ReadDeadline):
                self._post(events.DeadlineRead())
            elif isinstance(action, events.MoveAside):
                if problem:
                    self._post(events.MovedAside(0))
                else:
                    self._move_aside(action)
            elif isinstance(action, events.ReleaseNodes):
                self.workers.release(action)
            elif isinstance(action, events.HandOver):
                self._hand_over()
            elif problem and isinstance(action, events.StartTask):
                exited = events.TaskExited(action.task.spec.uid, AttemptEnd(cause=problem))
                self._post(events.StopRequested(problem), exited)
            elif problem and isinstance(action, events.PrefetchTask):
                self._post(events.TaskReturned(action.task.spec.uid))
            else:
                self.workers.perform([action])

    def _move_aside(self, action):
        moves = replaced.moves_due(self._session, self._state) if action.moves is None else action.moves

        def work():
            self._await_commit()
            if not self._committer:  # The loop has ended.
                return
            self._is_committing = True
            try:
                problem = self._keeper.commit_records()
            except Superseded:
                return
            finally:
                self._is_committing = False
            if problem:
                self._post(events.StopRequested(problem), events.MovedAside(0))
            else:
                replaced.carry_out(self._session, moves)
                self._post(events.MovedAside(action.replaced))

        self.process.start_thread(work)

    def _keep_committing(self):
        keeper, thread = self._keeper, self._committer
        while self._committer:
            if keeper.is_due and not self._is_committing:
                self._is_committing = True
                try:
                    keeper.commit()
                except Superseded as error:
                    self._error, self._committer = error, None
                    self._wake()
                self._is_committing = False
                if keeper.problem:
                    self._post(events.StopRequested(keeper.problem))
            thread.wait(_LONGEST_POLL_SECONDS if keeper.is_whole else COMMIT_SECONDS)

    def _stop_committing(self):
        self._committer = None
        self._await_commit()

    def _await_commit(self):
        """Waits as a thread would for the writer's lock."""
        pause = 0.001
        while self._is_committing:
            getcurrent().pause(pause := 4 * pause)
