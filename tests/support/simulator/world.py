"""Plays one seed: a session is run and resumed under faults, and then, without them, has to reach DONE."""

import contextlib
import gc
import io
import logging
import math
from functools import partial
from itertools import count
from random import Random
from unittest.mock import patch

import msgspec
from greenlet import getcurrent
from msgspec.structs import replace

from ensemble.coordinator import role
from ensemble.journal import segments
from ensemble.journal.queries import has_work
from ensemble.model.states import DONE
from ensemble.pilot.core import feeds
from ensemble.session import ownership, replaced
from ensemble.session.messages import Message, Request
from tests.support.simulator import incidents, own_job
from tests.support.simulator.batch_system import SimulatedBatchSystem
from tests.support.simulator.commands import Command
from tests.support.simulator.faults import Faults
from tests.support.simulator.file_system import FileSystem, SimulatedPath
from tests.support.simulator.hosts import Node, SimulatedHost
from tests.support.simulator.inbox import CheckedInbox
from tests.support.simulator.pools import has_pools
from tests.support.simulator.processes import Process
from tests.support.simulator.site import Site
from tests.support.simulator.sweeps import has_sweeps
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.truth import Truth
from tests.support.simulator.workflows import SERVICE, Workflows

_LONGEST_ROUND = 5 * 3600
_MOST_STEPS = 200_000
_MOST_CALM_ROUNDS = 40


class Violation(BaseException):
    """An invariant does not hold. No handler of the product's may take this for an error of its own."""


class World:
    """Holds all that one seed plays. With `trace`, each step, fault and committed record is given to that function."""

    directory = SimulatedPath("/simulated/session")

    def __init__(self, seed, trace=None):
        self.random, self.numbers, self._trace = Random(seed), count(1), trace
        self.began = 1e6
        self.timeline = Timeline(self.began)
        self.faults = Faults(self.random, self.log)
        self._scale = self.random.choice([1, 2, 3]) if has_pools(seed) else 1
        """A run with pools takes several times as many steps, so it may have more faults, further apart."""
        self._aims_at_work = has_pools(seed) and self.random.random() < 0.7
        """Whether faults come mostly while tasks run. That is a small part of the steps of a run with pools."""
        self.faults.event_chance /= self._scale
        if self._aims_at_work:
            self.faults.events.append(self.random.choice(["killed process", "crashed node"]))
        self.longest_lag = 2 * self.faults.lag
        """A view that is old already can then be cached."""
        self.files = FileSystem(self.timeline, self._on_file_changed)
        self.site = Site(seed)
        self.batch_system = SimulatedBatchSystem(self)
        self.workflows = Workflows(
            self.random,
            is_restricted=seed % 4 == 0,
            is_edited=seed % 8 == 4,
            has_pools=has_pools(seed),
            has_sweeps=has_sweeps(seed),
        )
        self.config = self.workflows.config(self.began, self.site)
        self._has_summaries = self.random.random() < 0.07
        self.truth = Truth(self)
        errors = self.random.choice([[0], [0, 0.5, -2], [0, 90, -500]])
        self.login_nodes = [Node(f"login{n}", self.random.choice(errors)) for n in range(2)]
        self.compute_nodes = [
            Node(f"n{n}", self.random.choice(errors)) for n in range(4 + 2 * has_pools(seed))
        ]
        if self.random.random() < 0.2:
            self.compute_nodes[0] = self.login_nodes[0]
        self.processes, self.commands = {}, []
        """Those that are alive. Each process has its host."""
        self._crashed_nodes, self._steps = set(), 0
        self._edits_left = self.random.randint(1, 4) if self.workflows.is_edited else 0
        """Those that come at any step, as faults do."""
        self._joins_left = (
            self.random.choice([0, 1] if self.config.pools else [1, 2]) if has_pools(seed) else 0
        )
        self.is_up_to_date = not self.workflows.is_edited
        """Whether an incremental run without faults has found nothing to do."""

    def play(self):
        """Raises `AssertionError` if an invariant is broken, and whatever the product raises where it must not."""
        logging.disable()
        try:
            # Only large sessions have summaries.
            summaries = patch.object(ownership, "FEWEST_TASKS", 0 if self._has_summaries else math.inf)
            moves = patch.object(replaced, "carry_out", self._move_aside)
            inboxes = patch.object(role, "Inbox", partial(CheckedInbox, self))
            with (
                summaries,
                moves,
                inboxes,
                patch.object(feeds, "_AHEAD", 1),  # Otherwise a small sweep would be handed out at once.
                own_job.without_real_files(),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                self._play()
        except Violation as violation:
            raise AssertionError(violation) from violation
        finally:
            logging.disable(logging.NOTSET)
            self._trace = None
            for process in list(self.processes):
                process.is_alive = False
                for thread in process.threads:
                    thread.unwind()
            # Readers of summaries change the collector's settings, and several may have been at it.
            gc.unfreeze()
            gc.enable()

    def fail(self, what):
        raise Violation(what)

    def log(self, *words):
        if self._trace:
            who = getattr(getcurrent(), "process", "")
            self._trace(f"{self.timeline.now - self.began:9.3f} {who!s:24} {' '.join(map(str, words))}")

    def step(self, call, subject="", is_critical=False):
        """Comes before each call to the outside. Others may run here, and a fault may strike.

        Faults come more often at a call that `is_critical`, as around a commit.
        """
        thread, faults, random = getcurrent(), self.faults, self.random.random
        thread.check_alive()
        self._steps += 1
        if self._steps > _MOST_STEPS:
            self.fail("the run does not end")
        if faults.events_left and random() < faults.event_chance * self._danger(is_critical):
            incidents.strike(self, self.random.choice(faults.events))
            thread.check_alive()
        # Most can go wrong with an edit while tasks run.
        if self._edits_left and random() < (0.15 if call == "loop" else 0.003) and self._has_session:
            self._edits_left -= 1
            self.start_command(Command.edit)
        if self._joins_left and random() < (0.2 if call == "loop" else 0.003) and self._has_session:
            self._joins_left -= 1
            own_job.submit_own_job(self)
        if random() < faults.switch_chance or thread.process.frozen_until > self.timeline.now:
            thread.pause(0.3 * random() ** 8)
        if self._trace:
            self.log(call, str(subject).removeprefix(f"{self.directory}/"))

    def check_alive(self):
        getcurrent().check_alive()

    def current_host(self):
        return self.processes[getcurrent().process]

    def start_process(self, role, node, work, job=None):
        """Returns the host of a new process, which will call `work` with it."""
        process = Process(self.timeline, role, node, next(self.numbers))
        host = self.processes[process] = SimulatedHost(self, process, job)
        process.on_exit.append(lambda: self._on_exit(process))
        process.start_thread(lambda: work(host))
        return host

    def start_command(self, work, *arguments):
        if work is Command.run or self._has_session:
            self.add_command(Command(self, self.random.choice(self.login_nodes), work, *arguments))

    def add_command(self, command):
        self.commands.append(command)
        return command

    def kill(self, process):
        self.faults.note("killed pilot" if process.role == "pilot" else "killed client")
        process.end()

    def crash(self, node):
        self._crashed_nodes.add(node)
        self.truth.forgive_uncommitted(node)
        node.cache.clear()
        if self.files.crash(node, self.random):
            self.faults.note("lost unsynced data")
        for process in [each for each in self.processes if each.node is node]:
            process.has_crashed = True
            process.end()

    def remove_session(self):
        self.files.remove(self.directory / "session.json")

    def wake_clients(self):
        for command in self.commands:
            command.process.threads[0].wake()

    def wake_coordinator(self, wakes_all=False):
        """Wakes the pilots that may play the coordinator; with `wakes_all`, also those that only follow it."""
        owner = self.truth.state.role and self.truth.state.role.job
        pilots = [job.pilot for job in self.batch_system.live_jobs() if job.pilot]
        owners = [each for each in pilots if each.number == owner and each.process.is_alive]
        for pilot in pilots:
            if (may_own := pilot in owners or pilot.is_over or not owners) or wakes_all:
                pilot.wake_link(has_duties=may_own)

    @property
    def _has_session(self):
        return self.files.find(self.directory / "session.json") is not None

    def _danger(self, is_critical):
        """Returns how much likelier than usual a fault is at this step."""
        danger = 4 if is_critical else 1
        if self._aims_at_work:
            danger *= 2 if self.truth.has_running_tasks and getcurrent().process.role == "pilot" else 0.1
        return danger

    def _play(self):
        self.log("CONFIG", self.workflows.user, vars(self.site), self.config)
        random, faults, state = self.random, self.faults, self.truth.state
        self._round(random.choice([0, 1, 1, 2, 4]), [(Command.run,)])
        for _ in range(random.choice([0, 0, 1, 2])):
            if state.state != DONE:
                rivals = random.choice([1, 1, 2])
                self._round(random.choice([1, 2]), [(Command.resume, random.random() < 0.3)] * rivals)
        if "submit" in faults.events:
            self._round(random.choice([0, 1, 2]), [(Command.submit,)] * random.choice([1, 3]))
        if self.workflows.is_edited:
            self._round(random.choice([0, 1, 2]), [(Command.edit,)] * random.choice([1, 1, 2]))
        if not self._has_session:
            return
        faults.stop()
        self._edits_left = self._joins_left = 0
        self.files.room = math.inf
        if pools := self.config.pools:
            self.config = replace(self.config, pools=replace(pools, max_node_hours=0, max_allocations=30))
        if state.state != DONE:
            # By then no clock takes a dead client's last sign of life for a fresh one.
            self.timeline.run_until(self.timeline.now + _LONGEST_ROUND)
            self._round(0, [(Command.status, True)])
        for _ in range(_MOST_CALM_ROUNDS):
            if self._is_done and self.is_up_to_date:
                break
            self._round(0, [(Command.catch_up,) if self.workflows.is_edited else (Command.resume, True)])
            # By then nobody expects a job that was only requested to be submitted.
            self.timeline.run_until(self.timeline.now + 60)
        else:
            self.fail(f"the session never gets done: {state.cause}")
        self.truth.check_answers(self.longest_lag, self._crashed_nodes)
        if self.workflows.is_edited:
            self.truth.sandboxes.check_up_to_date(self.workflows.file.tasks)

    def _move_aside(self, _session, moves):
        for move in moves:
            self.step("move", move.directory, is_critical=True)
            self.truth.sandboxes.move(move)
            self.faults.note("moved result")

    @property
    def _is_done(self):
        """Returns whether all work is done. A session that was stopped just then is not DONE, and needs no job."""
        state = self.truth.state
        tasks = (task for uid, task in state.tasks.items() if uid != SERVICE)
        return state.ended is not None and all(task.state == DONE for task in tasks) and not has_work(state)

    def _round(self, events, commands):
        """Starts commands, and waits until no process and no job is left."""
        self.faults.events_left = events * self._scale
        for command in commands:
            self.start_command(*command)
        timeline, deadline = self.timeline, self.timeline.now + _LONGEST_ROUND
        while self.processes or self.batch_system.live_jobs():
            if timeline.next_time > deadline:
                self.fail(f"the run does not end: {', '.join(map(str, self.processes))}")
            timeline.run_next()
        timeline.run_until(timeline.now)

    def _on_exit(self, process):
        self.log("ended:", process)
        del self.processes[process]
        self.commands = [each for each in self.commands if each.process is not process]

    def _on_file_changed(self, folder, name):
        if folder.endswith(segments.MARKER_FOLDER) and "/jobs/" in folder:
            self.truth.on_report("/".join(folder.split("/")[-4:-2]))
            self.wake_coordinator()
            if not (self.truth.state.role and self.truth.state.role.job):
                self.wake_clients()
        elif folder.endswith(segments.MARKER_FOLDER):
            self.truth.on_commit()
            self.wake_coordinator(wakes_all=True)
            if self._has_summaries and self.random.random() < 0.3:
                self.start_command(self.random.choice([Command.summarize, Command.status]))
            self.wake_clients()
        elif folder.endswith("inbox"):
            sender, number, _ = name.split(".")
            file = self.files.folders[folder][name]
            message = msgspec.json.decode(file.data, type=Message)
            self.truth.on_posted(Request(sender, int(number), message), file.node)
        elif name in ("exit", "lost", "finished", "submitted", "gone"):
            self.wake_clients()
            self.wake_coordinator()
        if folder.endswith("inbox") or name == "client":
            self.wake_coordinator()
            for job in self.batch_system.live_jobs():
                if job.pilot:
                    job.pilot.on_inbox_changed()
