"""Runs the worker's loop: `worker CONTACT_FILE head|node`. It ends, with its tasks, when the pilot is gone.

With `-`, the file's name comes on standard input.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ensemble.worker import cleanup, files, pilot_watchdog, process_tags, process_tree, protocol
from ensemble.worker.activity import Activity
from ensemble.worker.backlog import BATCH_SECONDS
from ensemble.worker.direct import Direct
from ensemble.worker.file_calls import FileCalls
from ensemble.worker.helpers import Helpers
from ensemble.worker.link import Link, connect
from ensemble.worker.logs import Log
from ensemble.worker.memory import MemoryKills
from ensemble.worker.meter import Meter
from ensemble.worker.notice import Notice
from ensemble.worker.ports import PortWatch
from ensemble.worker.probe import gpu_variables, probe
from ensemble.worker.processes import Processes
from ensemble.worker.progress import Progress
from ensemble.worker.run_orders import RunOrders
from ensemble.worker.runner import Runner
from ensemble.worker.sentinel import Sentinel
from ensemble.worker.spawning import Spawner

if TYPE_CHECKING:
    from ensemble.worker.python_pool import PythonPool

_BATCHING_SECONDS = 0.001
_HOLD_SECONDS = 0.015
_ORPHANED = 3
"""The exit status by which a worker tells its supervisor that the pilot has gone."""
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main(arguments: Sequence[str]) -> int:
    for number in protocol.WARNINGS:
        signal.signal(number, lambda *_: None)
    names = [] if arguments[1] == "head" else _node_names()
    node = names[0] if names else None
    # All of this takes some milliseconds, which the pilot's own worker has to spare while the pilot loads.
    hello, ports = _hello(names), PortWatch()
    taken_ports = ports.news()
    process_tree.adopt_orphans()
    contact_file = os.fsdecode(sys.stdin.buffer.read()) if arguments[0] == "-" else arguments[0]
    if not contact_file:
        return 0
    try:
        connection, contact = connect(contact_file)
    except OSError as error:
        _print_error(f"cannot reach the pilot: {error}")
        return 1
    job_tag = contact["tag"]
    process_tags.tag_self(job_tag)
    # Before it says hello: the pilot starts no task until all workers have.
    if contact["ended_jobs"]:
        cleanup.end_earlier_jobs(contact["ended_jobs"], job_tag, node)
    first, sentinel = os.getpid(), Sentinel()
    if node and (status := _fork_under_supervisor()) is not None:
        process_tree.end_all()
        cleanup.end_ranks(job_tag, node)
        if status == _ORPHANED:
            connection.close()
            for number in _ENDING_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
            pilot_watchdog.report_dead_pilot(os.path.dirname(contact_file), contact, node)
        return 0  # Or a launcher might end the other nodes' workers.
    worker = _Worker(Link(connection, contact["beat_seconds"]), job_tag, node, sentinel, ports)
    try:
        worker.serve(hello, taken_ports)
        return 0
    except TimeoutError:
        _print_error("hears nothing from the pilot, and ends its tasks")
    except OSError:
        pass  # The pilot is gone.
    finally:
        worker.end_tasks()
    return 0 if os.getpid() == first else _ORPHANED


def _print_error(what: str) -> None:
    with contextlib.suppress(OSError):
        print(f"the worker on {socket.gethostname()} {what}", file=sys.stderr, flush=True)


def _node_names() -> list[str]:
    given = os.environ.get(process_tags.NODE_VARIABLE) or os.environ.get("SLURMD_NODENAME")
    host = socket.gethostname()
    return [given, host] if given else [host]


def _hello(names: list[str]) -> protocol.Hello:
    note = os.environ.pop("ENSEMBLE_WORKER_NOTE", "")
    return protocol.Hello(op="hello", names=names, probe=probe(), gpu_variables=gpu_variables(), note=note)


def _fork_under_supervisor() -> int | None:
    """Forks. The child is the worker, and gets None; the parent is its supervisor, and gets its exit status.

    The parent inherits the tasks of a worker that is killed. It holds the connection open meanwhile, so the
    pilot starts them elsewhere only when they are gone from here. The pilot does the same for its own worker.
    """
    try:
        worker = os.fork()
    except OSError:
        return None
    if not worker:
        return None
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda caught, _: process_tree.send([worker], caught, signal.SIGCONT))
    while (ended := os.wait())[0] != worker:
        pass
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    return os.waitstatus_to_exitcode(ended[1])


class _Worker:
    """Waits for the pilot's orders, its children and its helpers in one loop, and sends the pilot the news.

    Each part has a `pause`: the seconds until it has something to do, or None if it only waits.
    """

    def __init__(
        self, link: Link, job_tag: int, node: str | None, sentinel: Sentinel, ports: PortWatch
    ) -> None:
        self._link, self._sentinel = link, sentinel
        self._poll = select.poll()
        self._log = Log(self._poll)
        self._meter = Meter(node)
        self._held: list[protocol.News] = []
        self._held_until = 0.0
        self._memory = MemoryKills()
        spawner = Spawner(job_tag)
        notes = Progress()
        self._helpers = Helpers(self._poll, Runner(spawner, notes).run, kept=[notes.sender.fileno()])
        self._file_calls = FileCalls(self._helpers)
        self._notice = Notice(node)
        self._is_head = node is None
        self._processes = Processes(
            spawner, self._helpers, self._file_calls, self._memory, self._log, sentinel, self._notice, notes
        )
        self._job_tag = job_tag
        self._run_orders = RunOrders()
        self._ports = ports
        self._python_pool: PythonPool | None = None
        self._rank_cleanup = cleanup.RankCleanup(node, self._memory)
        self._background = cleanup.BackgroundProcesses(node)
        self._activity = Activity(node, self._processes.output_seen, self._file_calls)
        self._signals, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)

    def serve(self, hello: protocol.Hello, taken_ports: list[protocol.TakenPorts]) -> None:
        link = self._link
        link.send([hello])
        link.send(taken_ports)
        pilot = link.connection.fileno()
        self._poll.register(pilot, select.POLLIN)
        self._poll.register(self._signals, select.POLLIN)
        while True:
            held = self._held_until - time.monotonic() if self._held else None
            pauses = (
                link.pause,
                self._processes.pause,
                self._helpers.pause,
                self._file_calls.pause,
                self._rank_cleanup.pause,
                self._background.pause,
                self._activity.pause,
                self._meter.pause,
                self._notice.pause,
                self._python_pool.pause if self._python_pool else None,
                held,
            )
            self._poll.modify(pilot, select.POLLIN | select.POLLOUT if link.unsent else select.POLLIN)
            ready = self._wait(min([each for each in pauses if each is not None]))
            caught = os.read(self._signals, 4096) if self._signals in ready else b""
            ending = [number for number in _ENDING_SIGNALS if number in caught]
            if ending and not self._outlives(ending):
                return
            if pilot in ready:
                for message in link.receive():
                    if message["op"] == "leave":
                        return
                    self._handle(message)
            if link.tick():
                self._memory.look()
                link.send(self._ports.news())
            news = self._step()
            # After the news has been gathered, since only then does the sentinel vouch for it.
            if news and (numbers := self._sentinel.new_signals()):
                self._notice.has_reached_sentinel |= signal.SIGTERM in numbers
                if self._notice.is_signaled:  # The sentinel shows that TERM only now.
                    numbers = [number for number in numbers if number != signal.SIGTERM]
                if not self._outlives(numbers):
                    return
            self._send_news(self._notice.screen(news) if self._notice.has_come else news)

    def _outlives(self, numbers: Sequence[int]) -> bool:
        """Tells the pilot of these signals. Returns whether they are only warnings, or may be a preemption's notice."""
        ending = [number for number in numbers if number not in protocol.WARNINGS]
        waits = self._notice.may_be(ending)
        if waits and self._notice.is_signaled:
            return True
        self._report_signals(numbers, waits)
        if waits:
            self._notice.on_signal()
            self._processes.give_back_prefetched()
            # What such a rank leaves may be saving its work.
            self._background.forget_all(self._notice.has_reached)
        return waits or not ending

    def _report_signals(self, numbers: Sequence[int], waits: bool) -> None:
        """Sends what is known from before these signals, and then tells of them."""
        signaled = (protocol.Signaled(op="signaled", number=each, waits=waits) for each in numbers)
        self._link.send([*self._held, *signaled])
        self._held = []

    def _wait(self, seconds: float) -> dict[int, int]:
        # Waking for each result of a very short call costs as much as the call.
        if self._python_pool and (delay := min(self._python_pool.slack, seconds, _BATCHING_SECONDS)) > 0:
            time.sleep(delay)
            seconds -= delay
        ready = dict(self._poll.poll(max(0, 1000 * seconds)))
        for descriptor, events in ready.items():
            self._log.on_readable(descriptor, events)
            self._helpers.on_readable(descriptor)
            if self._python_pool:
                self._python_pool.on_readable(descriptor)
        return ready

    def _send_news(self, news: list[protocol.News]) -> None:
        """Sends the news, or holds it back.

        News that frees no core can wait a moment, and so wakes the pilot once for many tasks.
        """
        self._held += news
        if self._held:
            now = time.monotonic()
            if now >= self._held_until or not all("successor" in each for each in news):
                self._link.send(self._held)
                hold = BATCH_SECONDS if self._processes.has_offers else _HOLD_SECONDS
                self._held, self._held_until = [], now + hold
                return
        self._link.send(())

    def end_tasks(self) -> None:
        self._processes.stop()
        self._notice.kill_unreachable()
        self._activity.close()
        if pool := self._python_pool:
            self._python_pool = None
            pool.close()
        with contextlib.suppress(KeyError):
            self._poll.unregister(self._link.connection)
        deadline = time.monotonic() + protocol.GRACE_SECONDS + 1
        while (self._processes or self._file_calls) and time.monotonic() < deadline:
            pause = self._file_calls.pause
            if self._signals in self._wait(0.1 if pause is None else min(pause, 0.1)):
                os.read(self._signals, 4096)
            self._file_calls.step()
            self._processes.step()
        process_tree.end_all()

    def _step(self) -> list[protocol.News]:
        self._helpers.dismiss()
        self._file_calls.step()
        news: list[protocol.News] = [*self._processes.step(), *self._rank_cleanup.step()]
        if self._python_pool:
            news = self._python_pool.step(news)
        if self._meter.pause is not None:
            for each in news:
                if each["op"] == "cleaned_up" and (usage := self._meter.finish(each["id"])):
                    each["usage"] = usage
            self._meter.step()
        for each in news:
            if each["op"] == "ended" or each["op"] == "returned" or each["op"] == "cleaned_up":
                self._activity.forget(each["id"])
                self._background.forget(each["id"])
        self._background.step()
        self._notice.step()
        if self._activity.pause is not None:
            news += self._activity.step(self._processes.held_back)
        return news

    def _handle(self, message: Any) -> None:
        if message["op"] == "run":
            message = self._run_orders.complete(message)
        match message["op"]:
            case "run" | "start" if self._notice.has_come:
                self._notice.keep_back(protocol.Returned(op="returned", id=message["id"]))
            case "calls" if self._notice.has_come:
                for tag, _, _ in message["calls"]:
                    self._notice.keep_back(protocol.Returned(op="returned", id=tag))
            case "run" if "script" not in message:
                self._processes.start(message)
            case "run" | "start":
                self._processes.start(message)
                self._notice.on_start()
            case "preempted":
                self._notice.confirm(message)
            case "calls" if self._python_pool:
                self._python_pool.start(message)
            case "define_pool":
                from ensemble.worker.python_pool import PythonPool  # Most workers never need it.

                self._python_pool = self._python_pool or PythonPool(
                    self._job_tag, self._processes, self._file_calls, self._poll
                )
                self._python_pool.define(message)
            case "evict" if self._python_pool:
                self._python_pool.evict(message)
            case "refresh":
                answer = protocol.Refreshed(op="refreshed", number=message["number"])
                self._file_calls.add(
                    files.refresh, [message["directories"]], lambda _: self._link.send([answer])
                )
            case "stop":
                self._processes.stop(message["id"])
                if self._python_pool:
                    self._python_pool.stop(message["id"])
            case "watch":
                self._activity.watch(message)
            case "expect":
                self._background.expect(message["id"])
                self._notice.on_start()
            case "measure":
                self._meter.add(message["id"])
            case "setup":
                self._log.path = message["log"]
                # The notice goes to the steps, and the pilot's own worker is in none.
                self._notice.reach = "" if self._is_head else message["notice_reach"]
                spawner = self._processes.spawner
                spawner.direct = Direct(message, dict(spawner.environment))
                self._processes.replace_helpers()
            case "await_begin":
                self._processes.late_starts.watch(message["id"])
            case "clean_up":
                self._rank_cleanup.add(message)
            case "welcome":
                # Only ranks are to have the node's name, by which they are told from launchers. A job that
                # a task has submitted must not pass on that task's table.
                foreign = (*protocol.LAUNCHER_PREFIXES, f"{process_tags.NODE_VARIABLE}=", "ENSEMBLE_AFTER=")
                own = {k: v for k, v in os.environ.items() if not f"{k}=".startswith(foreign)}
                self._processes.spawner.environment = own | message["environment"]
                if address := os.environ.get("FLUX_URI"):  # The job's is a socket on the pilot's node.
                    self._processes.spawner.environment["FLUX_URI"] = address
