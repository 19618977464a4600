"""Follows the attempts that are under way, from the core's action that starts one until nothing of it is left."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from ensemble.exceptions import Refused
from ensemble.journal.state import SessionState
from ensemble.journal.task_state import TaskState
from ensemble.launching import task_launch
from ensemble.model.attempt import AttemptEnd, Usage
from ensemble.model.cause import NODE_TOPIC, Cause
from ensemble.pilot import causes, launcher_errors
from ensemble.pilot.after_files import AfterFiles
from ensemble.pilot.core import events, pooled_calls
from ensemble.pilot.findings import with_findings
from ensemble.pilot.job_watch import JobWatch
from ensemble.pilot.notices import Notices
from ensemble.pilot.orders import Orders
from ensemble.pilot.passed_results import PassedResults
from ensemble.pilot.ports import PortPool
from ensemble.pilot.refreshes import Refreshes
from ensemble.pilot.startup import Ready
from ensemble.pilot.worker_connections import HEAD, Arrivals, WorkerConnections
from ensemble.pilot.worker_losses import WorkerLosses
from ensemble.pilot.worker_news import Success
from ensemble.readiness.colocation import nodes_of
from ensemble.session.config import Config
from ensemble.session.directory import Session
from ensemble.text import count
from ensemble.worker import files, process_tags, protocol
from launch_methods.base import LaunchMethod
from launch_methods.layout import Layout
from launch_methods.registry import FORK

# Less than the least time that the pilot keeps for closing the journal.
_SHUTDOWN_SECONDS = 2 * protocol.GRACE_SECONDS
_CHECKS_PER_STALL_TIMEOUT = 4
_EXIT_CODES_OF_JOB_SIGNALS = (130, 137, 138, 140, 142, 143)
_NO_LAYOUT = Layout(())
"""The layout of a task that is only prefetched."""
_NO_NODES: set[str] = set()
"""Shared by all attempts that await no node, since nothing is ever added to those."""


class _Attempt(msgspec.Struct, eq=False, gc=False):
    tag: int
    task: TaskState
    layout: Layout
    method: LaunchMethod
    worker: str
    awaited: set[str]
    """The nodes of a launched task whose workers have yet to say that nothing of it is left."""
    started: float
    ended: protocol.Ended | None = None
    oom_node: str | None = None
    usage: Usage | None = None
    unmeasured: bool = False
    port: int = 0
    interrupted: bool = False
    """Whether a preemption's TERM has reached its ranks on some node."""
    spared: bool = True
    """Whether each node so far has said that a preemption's TERM has come, and has not disturbed them."""


class Attempts:
    """Turns the core's actions into orders for the workers, and the workers' news into events for the core.

    An attempt is known to the workers by its tag (see `process_tags`). The orders of a step are collected, and
    `flush` sends them.
    """

    def __init__(
        self,
        session: Session,
        config: Config,
        nodes: Sequence[str],
        tag: int,
        variables: Mapping[str, str],
        post: Callable[..., None],
        step: Callable[[Sequence[events.Event]], None],
        job_watch: JobWatch,
        state: SessionState,
    ) -> None:
        """`post` leaves events for the core's next step. `step` has it take those, and some more, at once."""
        self.connections = WorkerConnections(
            nodes, self.on_news, self._on_lost, lambda: job_watch.is_suspended
        )
        self.refreshes = Refreshes(self.connections)
        self._session, self._config, self._post, self._job_watch = session, config, post, job_watch
        self._step = step
        self._variables = dict(variables)
        """Shared with `_orders`."""
        self._local = config.job.system == "local"
        self._job_tag = tag
        self._number = 0
        self._ready: Ready | None = None
        self._orders: Orders | None = None
        self._has_node_workers = self._runs_directly = False
        self._by_tag: dict[int, _Attempt] = {}
        self._by_uid: dict[str, _Attempt] = {}
        """Is brought up to date only by `_attempt_of`, since few tasks are ever stopped."""
        self._after_files, self._passed = AfterFiles(session, state), PassedResults(session, state)
        self._held: dict[str, events.StartTask] = {}
        """By uid, the starts that wait for a file about the tasks that they come after."""
        self._notices = Notices(self.connections, job_watch, self._with_checkpoint_signals)
        self.losses = WorkerLosses(
            self.connections, job_watch, self._notices, session.log, post, self._on_losses_reported
        )
        self._outbox: dict[str, list[protocol.Order]] = defaultdict(list)
        self._is_shutting_down = False
        self._ports = PortPool(start=int.from_bytes(os.urandom(4), "big"))
        self._taken_ports: dict[str, frozenset[int]] = {}

    @property
    def workers_need_time(self) -> bool:
        return self._ready is not None and (
            bool(self._by_tag)
            or all(map(self.connections.has, self.connections.probes.keys() - self.losses.leaving))
        )

    def begin(self, ready: Ready) -> None:
        """Sends each worker its setup, once start-up has succeeded."""
        self._ready, self._orders = (
            ready,
            Orders(self._session, ready.site, self._variables, self._after_files, self._passed),
        )
        self.losses.has_begun = True
        self._has_node_workers = len(self.connections.probes) > 1
        # A rehearsal is to try the wrappers.
        self._runs_directly = (self._local or self._has_node_workers) and not self._config.rehearsal
        self._send_setup()

    def follow(self, state: SessionState) -> None:
        """Takes the tasks that others come after from another state of the same session from now on."""
        self._after_files.follow(state)
        self._passed.follow(state)

    def update_variables(self, variables: Mapping[str, str]) -> None:
        """Changes what the tasks get that start from now on."""
        self._variables.update(variables)
        self._send_setup()

    def go_on_without(self, nodes: Iterable[str], job_variables: Mapping[str, str]) -> None:
        """Ends the workers of nodes that have been given back, and tells later launchers of the smaller job."""
        for node in nodes:
            self.connections.send(node, [protocol.Leave(op="leave")])
        self.connections.change_job_variables(job_variables)
        self._send_setup()

    def _send_setup(self) -> None:
        if self._ready and self._orders:
            for worker in self.connections.probes:
                node = next(iter(self._ready.site.nodes)) if self._local else worker
                self.connections.send(worker, [self._orders.setup(node)])

    def start(self, action: events.StartTask) -> None:
        """Orders a task's start: in a pooled process, as a lone rank, or with its wrapper."""
        ready, orders = self._ready, self._orders
        assert ready is not None and orders is not None, (
            "the core starts tasks only after the nodes have joined"
        )
        task, layout = action.task, action.layout
        if task.spec.after and (writer := self._unwritten(task)):
            self._held[task.spec.uid] = action
            writer.write(task, partial(self._on_written, action, writer.subject))
            return
        if task.spec.call and self._runs_directly and pooled_calls.fits(task.spec):
            self._start_call(task, layout, layout.runs[0].nodes[0])
            return
        if orders.pooled_gpu_nodes:
            for name, eviction in orders.evictions(layout):
                self._outbox[HEAD if self._local else name].append(eviction)
        if self._runs_directly and task_launch.is_lone_rank(task.spec):
            self._start_lone_rank(task, layout, layout.runs[0].nodes[0])
            return
        if task.spec.shape.launched and not ready.has_found_launcher:
            try:
                ready = self._ready = ready.with_launcher(self._config, task.spec.shape)
            except Refused as error:
                self._post(events.TaskExited(task.spec.uid, AttemptEnd(cause=Cause("launcher", str(error)))))
                return
        method, node = task_launch.route(
            task,
            layout,
            ready.method,
            self._local or self._has_node_workers,
            ready.on_one_node and ready.on_one_node.method,
        )
        worker = HEAD if node is None or self._local else node
        remote = node is None and self._has_node_workers
        nodes: set[str] = set()
        if remote:
            nodes = {name for run in layout.runs for name in run.nodes} - self.losses.reported
        attempt = _Attempt(self._new_tag(), task, layout, method, worker, nodes, time.monotonic())
        self._by_tag[attempt.tag] = attempt
        if worker in self.losses.reported:  # A service keeps its place.
            self._give_up(attempt, "its worker was lost")
            return
        own = ready.on_one_node if ready.on_one_node and method is ready.on_one_node.method else None
        if task.spec.shape.launched and (caveat := own.warning if own else ready.caveat):
            self._post(events.Noticed("node-local" if own else "launcher", caveat))
        site = replace(ready.site, settings=own.settings) if own else ready.site
        if task_launch.needs_port(task.spec):
            first = HEAD if self._local else layout.runs[0].nodes[0]
            attempt.port = self._ports.take(self._taken_ports.get(first, ()))
        order = orders.start(attempt.tag, task, layout, method, site, attempt.port)
        for name in nodes:
            self._outbox[name].append(protocol.Measure(op="measure", id=attempt.tag))
        if not method.single_node or own:
            hosts = nodes
            if not nodes and (self._local or own):
                hosts = {worker}
            for name in hosts:
                self._outbox[name].append(protocol.Expect(op="expect", id=attempt.tag))
        self._outbox[worker].append(order)
        if task.spec.timeout or task.spec.stall_timeout:
            self._outbox[worker].append(protocol.AwaitBegin(op="await_begin", id=attempt.tag))
        if task.spec.stall_timeout:
            self._watch(attempt, [order["stdout"], order["stderr"]])

    def prefetch(self, action: events.PrefetchTask) -> None:
        assert self._orders is not None, "the core prefetches tasks only after the nodes have joined"
        task, node = action.task, action.node
        if task.spec.after and self._unwritten(task):
            self._post(events.TaskReturned(task.spec.uid))
            return
        if task.spec.call:
            self._start_call(task, None, node)
        else:
            self._start_lone_rank(task, None, node)

    def stop(self, uid: str) -> None:
        if self._held.pop(uid, None):
            self._post(
                events.TaskExited(uid, AttemptEnd(cause=Cause("signal", "it was stopped before it began")))
            )
        elif attempt := self._attempt_of(uid):
            self._outbox[attempt.worker].append(protocol.Stop(op="stop", id=attempt.tag))
            # By then a silent node has been lost. What is left is stuck in the kernel, as on a dead file system.
            patience = self.connections.timeout + protocol.GRACE_SECONDS + 2 * protocol.DYING_SECONDS
            asyncio.get_running_loop().call_later(patience, self._give_up, attempt, "it would not end")

    def limit_shutdown(self) -> None:
        """Sets a time at which all open attempts are given up.

        The session is ending, and its journal has to be closed whether or not all tasks answer.
        """

        def give_up() -> None:
            for attempt in list(self._by_tag.values()):
                self._give_up(attempt, "it would not end")

        if not self._is_shutting_down:
            self._is_shutting_down = True
            self._notices.on_job_ending()
            asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, give_up)

    def flush(self) -> None:
        for worker, batch in self._outbox.items():
            self.connections.send(worker, batch)
        self._outbox.clear()

    def _unwritten(self, task: TaskState) -> AfterFiles | PassedResults | None:
        """Returns what has yet to write a file for a task that comes after others, if anything."""
        if not self._after_files.is_ready(task):
            return self._after_files
        return None if self._passed.is_ready(task) else self._passed

    def _on_written(self, action: events.StartTask, subject: str, problem: Exception | None) -> None:
        if self._held.get(uid := action.task.spec.uid) is not action:
            return
        del self._held[uid]
        if problem is None:
            self.start(action)
            self.flush()
            return
        if isinstance(problem, OSError) and problem.errno in files.FULL:
            self._post(events.StopRequested(causes.no_room(self._session.directory, str(problem.strerror))))
        cause = Cause("staging", f"{subject} could not be written: {problem}", topic="after file")
        self._post(events.TaskExited(uid, AttemptEnd(cause=cause)))

    def _start_lone_rank(self, task: TaskState, layout: Layout | None, node: str) -> None:
        """Orders a task that its node's worker puts in its place. Without a layout, the task is prefetched."""
        assert self._orders is not None, "the core starts tasks only after the nodes have joined"
        spec, tag, worker = task.spec, self._new_tag(), HEAD if self._local else node
        attempt = _Attempt(tag, task, layout or _NO_LAYOUT, FORK, worker, _NO_NODES, 0)
        self._by_tag[tag] = attempt
        if worker in self.losses.reported:
            self._give_up(attempt, "its worker was lost")
            return
        self._outbox[worker].append(self._orders.run(tag, task, layout, worker))
        if spec.timeout or spec.stall_timeout:
            self._outbox[worker].append(protocol.AwaitBegin(op="await_begin", id=tag))
        if spec.stall_timeout:
            self._watch(attempt, [*self._orders.outputs(task)])

    def _start_call(self, task: TaskState, layout: Layout | None, node: str) -> None:
        """Orders a call in a pooled process. Without a layout, the call is prefetched."""
        assert self._orders is not None, "the core starts tasks only after the nodes have joined"
        worker = HEAD if self._local else node
        attempt = _Attempt(self._new_tag(), task, layout or _NO_LAYOUT, FORK, worker, _NO_NODES, 0)
        self._by_tag[attempt.tag] = attempt
        if worker in self.losses.reported:
            self._give_up(attempt, "its worker was lost")
        else:
            self._orders.add_call(self._outbox[worker], attempt.tag, task, layout, node)

    def _attempt_of(self, uid: str) -> _Attempt | None:
        """Returns the task's open attempt, if it has one."""
        if (attempt := self._by_uid.get(uid)) and self._by_tag.get(attempt.tag) is attempt:
            return attempt
        self._by_uid.pop(uid, None)
        if len(self._by_uid) > 2 * len(self._by_tag):  # Most of those have ended.
            self._by_uid.clear()
        for new in reversed(self._by_tag.values()):
            if self._by_uid.get(new.task.spec.uid) is new:
                break
            self._by_uid[new.task.spec.uid] = new
        return self._by_uid.get(uid)

    def _new_tag(self) -> int:
        while True:
            self._number = self._number % (process_tags.ATTEMPTS - 1) + 1
            if (tag := self._job_tag + self._number) not in self._by_tag:
                return tag

    def _watch(self, attempt: _Attempt, output: list[str]) -> None:
        """Asks the workers to report the activity of a task that has a `stall_timeout`."""
        every = min(max(attempt.task.spec.stall_timeout / _CHECKS_PER_STALL_TIMEOUT, 0.05), 60)
        order = protocol.WatchActivity(op="watch", id=attempt.tag, every=every, files=output, cpu="all")
        if attempt.awaited:
            on_a_node = protocol.WatchActivity(op="watch", id=attempt.tag, every=every, files=[], cpu="ranks")
            for node in attempt.awaited:
                self._outbox[node].append(on_a_node)
            order["cpu"] = "none"
        elif not attempt.method.single_node:
            order["cpu"] = "ranks"
        self._outbox[attempt.worker].append(order)

    def on_news(self, arrivals: Arrivals) -> None:
        """Takes in what the workers have sent, and passes the events on in its order."""
        by_tag = self._by_tag
        exits: list[events.TaskExited] = []
        for worker, messages in arrivals:
            for news in messages:
                if isinstance(news, Success):
                    done = by_tag.get(news.id)
                    # Nearly all news is this, and needs no diagnosis.
                    if done is not None and done.method is FORK:
                        del by_tag[news.id]
                        if done.port:
                            self._ports.give_back(done.port)
                        successor = self._pass_place(done, news.successor) if news.successor else None
                        end = AttemptEnd(0, None, news.usage, news.outcome)
                        if news.findings is not None:
                            end = with_findings(end, news.findings)
                        exits.append(events.TaskExited(done.task.spec.uid, end, successor, news.seconds))
                        continue
                if exits:
                    self._post(*exits)
                    exits.clear()
                self._on_message(worker, news.as_message() if isinstance(news, Success) else news)
        if exits:
            self._step(exits)  # A core that has come free does not wait for another round of the loop.

    def _on_message(self, worker: str, news: protocol.News | protocol.TakenPorts) -> None:
        where = worker or "the pilot's host"
        if news["op"] == "ports":
            self._taken_ports[worker] = frozenset(news["taken"])
            return
        if news["op"] == "refreshed":
            self.refreshes.on_answer(worker, news["number"])
            return
        if news["op"] == "signaled":
            self._notices.on_signaled(worker, news)
            return
        if news["op"] == "crowded":
            message = (
                f"The limit on processes lets only {count(news['running'], 'task')} run at once on "
                f"{where}; the others wait. Raise `ulimit -u` if you can."
            )
            self._post(events.Noticed("crowded", message))
            return
        if (attempt := self._by_tag.get(news["id"])) is None:
            return
        if news["op"] == "returned":
            self._give_up(attempt, "")
            return
        if news["op"] == "began":
            self._post(events.TaskBegan(attempt.task.spec.uid))
            return
        if news["op"] == "active":
            self._post(events.TaskActive(attempt.task.spec.uid))
            return
        # A launcher beside the pilot has used nothing of the task's, unless all is on one computer.
        if worker != HEAD or self._local:
            if usage := news.get("usage"):
                attempt.usage = _added(attempt.usage, *usage)
            else:
                attempt.unmeasured = True
        if news.get("stuck"):
            message = (
                f"A process of {attempt.task.path} on {where} cannot be killed, and may slow other tasks."
            )
            self._post(events.Noticed(f"stuck {worker}", message))
        # Where a launcher runs says nothing of its ranks' memory, unless all is on one computer.
        if news.get("oom") and (worker != HEAD or self._local):
            attempt.oom_node = attempt.oom_node or worker or attempt.layout.runs[0].nodes[0]
        if news["op"] == "ended":
            self._on_ended(attempt, news)
        else:
            attempt.awaited.discard(worker)
            attempt.interrupted |= "interrupted" in news
            attempt.spared &= "spared" in news
        if attempt.ended and not attempt.awaited:
            self._conclude(attempt, attempt.ended)

    def _on_ended(self, attempt: _Attempt, ended: protocol.Ended) -> None:
        """Notes the end of the task's first process, and has its ranks' nodes clean up."""
        attempt.ended = ended
        if full := ended.get("full"):
            self._post(events.StopRequested(causes.no_room(self._session.directory, full)))
        if attempt.awaited:
            seconds = time.monotonic() - attempt.started
            order = protocol.CleanUp(
                op="clean_up", id=attempt.tag, killed=causes.was_killed(ended), seconds=seconds
            )
            # Its worker may live on where only the launcher's daemon has died; it could run no more ranks.
            for node in attempt.awaited & launcher_errors.failed_nodes(ended["stderr"]):
                self.connections.drop(node)
            for node in attempt.awaited:
                self.connections.send(node, [order])

    def _conclude(self, attempt: _Attempt, ended: protocol.Ended) -> None:
        """Tells the core how an attempt has ended, now that nothing of it is left."""
        self._forget(attempt)
        if attempt.worker == HEAD and self._has_node_workers and self._job_watch.is_preempted:
            is_cut_off = attempt.interrupted or not attempt.method.outlives_notice
            ended["interrupted"] = is_cut_off or "interrupted" in ended
            ended["spared"] = attempt.spared
        usage = None if attempt.unmeasured else attempt.usage
        seconds = ended.get("seconds", 0)
        successor_uid = self._pass_place(attempt, ended.get("successor", 0))
        news = causes.interpret(ended, attempt.task, attempt.layout, attempt.method, attempt.oom_node)
        if self._config.rehearsal:  # No rank is on its node.
            news = [
                each for each in news if not (isinstance(each, events.Noticed) and each.topic == "misplaced")
            ]
        exited = news[-1]
        assert isinstance(exited, events.TaskExited)
        end = msgspec.structs.replace(exited.end, usage=usage)
        news[-1] = events.TaskExited(exited.uid, end, successor_uid, seconds)
        if end.cause and not ended.get("interrupted") and _may_be_cut_off(end, ended["stderr"]):
            self._job_watch.hold(self._post_failure, attempt, news)
        else:
            self._post(*news)

    def _post_failure(self, attempt: _Attempt, news: list[events.Event]) -> None:
        """Posts an attempt's failure; as none of its own, if the batch system's signal has reached its nodes."""
        *notices, exited = news
        assert isinstance(exited, events.TaskExited)
        workers = (attempt.worker, *(node for run in attempt.layout.runs for node in run.nodes))
        numbers = [self._notices.ending[worker] for worker in workers if worker in self._notices.ending]
        numbers += (number for number in self._notices.warnings if exited.end.exit_code == 128 + number)
        if numbers:
            exited.end = msgspec.structs.replace(exited.end, cause=causes.cut_off_by(numbers[0]))
        self._post(*notices, exited)

    def _with_checkpoint_signals(self) -> Iterator[tuple[int, Iterable[str]]]:
        for attempt in self._by_tag.values():
            if attempt.task.spec_as_run.recipe.checkpoint_signal:
                yield attempt.tag, nodes_of(attempt.layout)

    def _pass_place(self, attempt: _Attempt, tag: int) -> str | None:
        """Gives the attempt's layout to the prefetched one with this tag, if any, and returns that task's uid."""
        if (successor := self._by_tag.get(tag)) is None:
            return None
        successor.layout = attempt.layout
        return successor.task.spec.uid

    def _on_lost(self, worker: str) -> None:
        self.refreshes.on_lost(worker)
        self.losses.add(worker)

    def _on_losses_reported(self, workers: set[str]) -> None:
        for attempt in list(self._by_tag.values()):
            attempt.awaited -= workers
            if attempt.ended and not attempt.awaited:
                self._conclude(attempt, attempt.ended)
            elif attempt.worker in workers and not attempt.ended:
                self._give_up(attempt, f"node {attempt.worker} was lost while the task ran on it", NODE_TOPIC)

    def _give_up(self, attempt: _Attempt, why: str, topic: str = "") -> None:
        """Ends an attempt that is still open: it is returned if only prefetched, and otherwise counts as lost."""
        if self._by_tag.get(attempt.tag) is attempt:
            self._forget(attempt)
            if attempt.layout is _NO_LAYOUT:
                self._post(events.TaskReturned(attempt.task.spec.uid))
                return
            cause = Cause("node_lost", why, node=attempt.worker or None, topic=topic)
            self._post(events.TaskExited(attempt.task.spec.uid, AttemptEnd(cause=cause)))

    def _forget(self, attempt: _Attempt) -> None:
        if attempt.port:
            self._ports.give_back(attempt.port)
        del self._by_tag[attempt.tag]


def _may_be_cut_off(end: AttemptEnd, stderr: str) -> bool:
    """Returns whether a failure looks as it would if the batch system had signaled the task."""
    return (
        (end.cause is not None and end.cause.kind == "launcher")
        or end.exit_code in _EXIT_CODES_OF_JOB_SIGNALS
        or launcher_errors.says_step_canceled(stderr)
    )


def _added(before: Usage | None, cpu_seconds: float, peak_mb: float) -> Usage:
    if not before:
        return Usage(cpu_seconds, peak_mb)
    return Usage(round(before.cpu_seconds + cpu_seconds, 3), max(before.peak_mb, peak_mb))
