"""Plays the user's commands. Each makes the calls of its namesake, without the planning and the printing."""

import contextlib

from greenlet import getcurrent

from ensemble.client import repairs
from ensemble.client import resume as resuming
from ensemble.client.follow import Follower, Signals
from ensemble.client.further_tasks import FurtherTasks, NewJob
from ensemble.client.heartbeat import BEAT_SECONDS
from ensemble.client.session_client import SessionClient
from ensemble.exceptions import EnTKError, Refused
from ensemble.journal import records
from ensemble.journal.queries import has_work
from ensemble.journal.reader import Damaged, Rewound
from ensemble.model.states import DONE, FINAL, RUNNING
from ensemble.session.directory import Session
from ensemble.session.ownership import SessionJournal
from ensemble.summary import store
from ensemble.summary.partial import PartialState
from ensemble.views.observer import briefly
from tests.support.simulator import chain_checks
from tests.support.simulator.script import Script
from tests.support.simulator.specs import edit_of
from tests.support.simulator.sweeps import with_sweeps
from tests.support.simulator.workflows import SERVICE

_DELAYS_A_CANCEL = ("full disk", "silent batch system", "stalled call")


class _NoProgress(contextlib.AbstractContextManager):
    def __init__(self, session, state):
        pass

    def _ignore(self, *_):
        pass

    __exit__ = note = job = jobs = say = job_status = tick = _ignore


class _Pauses:
    """Stands for the event on which a follower pauses."""

    def wait(self, seconds):
        getcurrent().sleep(seconds)

    def clear(self):
        pass


class _Planner:
    """Finds some jobs too small, and otherwise plans the same job as ever."""

    def __init__(self, world, state):
        self._world, self._state = world, state
        self._least_job = len(state.jobs) + 2 * (world.random.random() < 0.3)

    def check_fit(self, message):
        job = self._state.job
        is_for_submits = all(task.stage.pipeline.spec.submitted for task in self._state.unfinished_tasks())
        if not self._state.pools and job.number < self._least_job and job.started is None and is_for_submits:
            raise Refused("the job is too small")

    def may_grow(self):
        return True

    def job_for(self, state, waits):
        kind = "job for a submit" if self._state.ended else "replaced job"
        return NewJob(self._world.config, lambda: self._world.faults.note(kind))


class Command:
    """Is one client process. `work` is one of the methods below."""

    def __init__(self, world, node, work, *arguments, job=None):
        self._world, self._work, self._arguments = world, work, arguments
        self.signals = Signals()
        self.host = world.start_process(work.__name__, node, self._main, job)
        self.process, self._session = self.host.process, Session(world.directory, self.host)

    def open(self):
        return SessionClient.open(self._session)

    def run(self):
        world, session, now = self._world, self._session, self.host.time()
        world.files.make_folder(session.directory)
        world.files.make_folder(session.inbox)
        self._start_heartbeat()
        added = [records.PipelineAdded(now, with_sweeps(each)) for each in world.workflows.first_pipelines()]
        groups = [records.GroupsDefined(now, dict(world.workflows.groups))] if world.workflows.groups else []
        first = [records.SessionOpened(now, records.FORMAT), *groups, *added]
        try:
            client = SessionClient.create(SessionJournal(session), world.config, first)
        except (OSError, Refused):
            world.remove_session()
            return
        self._follow(client)

    def resume(self, retry_failed):
        world = self._world
        client = self.open()
        if client.is_live():
            Follower(client, self.signals, progress=_NoProgress, wake=_Pauses()).follow()
            if world.workflows.user != "script" or self.signals.interrupts:
                return
        client.await_the_end(self.signals.stop)
        now = self.host.time()
        changes = [records.SessionResumed(now, retry_failed)]
        suspended = (uid for uid, pipeline in client.state.pipelines.items() if pipeline.suspended)
        changes += (records.PipelineSuspended(now, uid, False) for uid in suspended)
        if has_work(trial := resuming.trial_state(self._session, changes), world.config.on_failure):
            changes += repairs.outdated(client.state, trial, now)
            client.resume(changes, world.config, self._prepare)
            self._follow(client)

    def edit(self):
        """Changes the file, and runs it incrementally, at times with an option."""
        random, file = self._world.random, self._world.workflows.file
        self._world.faults.note("edit")
        for _ in range(random.choice([1, 1, 2, 4])):
            file.change()
        option = random.choice([None, None, None, "rerun", "only", "keep"])
        self._run_incrementally({option: {random.choice(file.tasks).uid}} if option else {})

    def catch_up(self):
        self._run_incrementally({})

    def cancel(self):
        world, began = self._world, self._world.timeline.now
        client = self.open()
        client.monitor.look()
        if client.state.ended is None:
            client.cancel("the user asked")
            is_excused = any(world.faults.counts[kind] for kind in _DELAYS_A_CANCEL)
            if not (is_excused or world.truth.last_end >= began or client.state.ended):
                world.fail("a cancel has returned, and the session goes on")
            chain_checks.after_cancel(world, client.state)

    def cancel_tasks(self):
        client = self.open()
        client.monitor.look()
        uids = [uid for uid, task in client.state.tasks.items() if task.state not in FINAL and uid != SERVICE]
        if client.state.ended is None and uids:
            client.cancel_tasks([*uids[: self._world.random.randint(1, 3)], "unknown"], "the user asked")

    def submit(self):
        world, client = self._world, self.open()
        if world.workflows.user != "executor":
            message = world.workflows.submission(client.state.tasks)
            added = FurtherTasks(client, message, _Planner(world, client.state), self.signals.stop).add()
            world.truth.check_submitted(message, added.pipeline.spec)

    def status(self, must_have_ended=False):
        truth = self._world.truth

        def check(observer):
            if must_have_ended and observer.state.ended is None:
                self._world.fail("no process is left, and the session has not ended")
            # Only clocks say whether a submitter on another node is alive.
            jobs = observer.state.jobs if observer.has_concluded else ()
            if any(job.handle and truth.is_at_work(job.number) for job in jobs):
                self._world.fail("a session is shown as ended while its pilot is at work")
            if isinstance(observer.state, PartialState) and not observer.has_concluded:
                truth.check_state(observer.state, observer.journal.reader.position, "summary plus tail")
                self._world.faults.note("reader of a summary")

        briefly(self._session, check)

    def summarize(self):
        """Does one round of the process that a pilot starts for a large session."""
        with contextlib.suppress(*store.WRITE_ERRORS):
            store.advance(self._session.directory, self.host.disk)

    def _run_incrementally(self, wishes):
        world, client = self._world, self.open()
        pipelines = list(map(with_sweeps, world.workflows.file.pipelines))
        state, note = client.state, world.faults.note

        def compare():
            # A running task that is kept does not wait for those before it, as the user has asked.
            if any(
                uid in state.tasks and state.tasks[uid].state == RUNNING for uid in wishes.get("keep", ())
            ):
                del wishes["keep"]
            edit = edit_of(state, pipelines, dict(world.workflows.groups), **wishes)
            world.truth.sandboxes.kept |= edit.difference.kept
            return edit

        while client.has_a_job():
            if (edit := compare()).difference.changes_nothing:
                return
            if not client.request(edit.message(), self.signals.stop).refusal:
                note("edit of a live job" if client.job.started else "edit of a queued job")
                return
            note("refused edit")
            self.host.sleep(1)
            client.read()
        client.await_the_end(self.signals.stop)
        if (edit := compare()).difference.changes_nothing and state.state == DONE:
            world.is_up_to_date = not world.faults.are_on
            return
        changes = resuming.Changes(later=edit.message().records_at(self.host.time()))
        trial = resuming.trial_state(self._session, found := changes.records(self.host.time()))
        if not has_work(trial, world.config.on_failure):
            resuming.commit_without_job(
                client, resuming.records_without_job(state, changes, trial, self.host.time())
            )
            note("edit without a job")
            return

        def prepare():
            resuming.move_replaced_aside(client)
            self._prepare()

        client.resume(found, world.config, prepare)
        note("edit of an ended session")
        self._follow(client)

    def _main(self, _host):
        try:
            self._work(self, *self._arguments)
        except (Damaged, Rewound):
            raise
        except (EnTKError, Refused, KeyboardInterrupt) as refusal:
            self._world.log("refused", refusal)
            if not self._world.faults.are_on:
                raise

    def _follow(self, client):
        user = self._world.workflows.user
        if user == "detached":
            return
        script = None if user == "yaml" else Script(self._world, client)
        follower = Follower(client, self.signals, script, progress=_NoProgress, wake=_Pauses())
        try:
            follower.follow()
            # An Executor's calls that came as its idle job was given back ask for another.
            while (
                user == "executor"
                and script.unanswered
                and not (client.state.cause or self.signals.interrupts)
            ):
                client.await_the_end(self.signals.stop)
                resumed = records.SessionResumed(self.host.time(), automatic=True)
                client.resume([resumed], self._world.config, lambda: None)
                follower.follow()
        except OSError as error:  # The script gets it from the call that sends its changes.
            if not (script and self._world.faults.counts["full disk"]):
                raise
            self._world.log("refused", error)

    def _prepare(self):
        self.host.disk.remove(self._session.client_heartbeat)
        self._start_heartbeat()

    def _start_heartbeat(self):
        """Does what the shell of `ClientHeartbeat` does, which outlives `kill -9` but not its node."""
        world, process, file = self._world, self.process, self._session.client_heartbeat
        if world.workflows.user == "detached":
            return

        def beat(number):
            found = world.files.find(file)
            is_own = found and (not found.data or found.data.startswith(process.id.encode()))
            if process.is_alive and (is_own or not number):
                world.files.put(file, f"{process.id} {number}\n".encode(), process.node)
                world.timeline.after(BEAT_SECONDS, beat, number + 1)

        def leave():
            found = world.files.find(file)
            if found and found.data.startswith(process.id.encode()) and not process.has_crashed:
                world.files.put(file, b"gone\n", process.node)

        world.truth.client = process
        beat(0)
        process.on_exit.append(leave)
