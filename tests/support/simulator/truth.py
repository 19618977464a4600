"""Knows what has really happened, and holds each committed record against that."""

from collections import Counter

from ensemble.journal import records
from ensemble.journal.reader import JournalReader
from ensemble.journal.segments import Extent
from ensemble.journal.state import SessionState
from ensemble.model.cause import LEFT_OUT
from ensemble.model.states import CANCELED, DONE, FAILED, FINAL, RUNNING
from ensemble.session.messages import Cancel, Update
from tests.support.simulator import chain_checks
from tests.support.simulator.file_system import TrueDisk
from tests.support.simulator.pool_checks import PoolChecks
from tests.support.simulator.sandboxes import Sandboxes
from tests.support.simulator.workflows import SERVICE
from tests.support.states import everything

_OWN_FAILURES = ("exit", "signal", "out_of_memory")


class Truth:
    """Is told of each attempt by the workers, of each request and commit by the file system.

    What is wrong goes to `world.fail`.
    """

    def __init__(self, world):
        self._world, self._fail = world, world.fail
        self.state = SessionState()
        """What the committed records add up to."""
        self.reader = JournalReader(world.directory, disk=TrueDisk(world.files))
        self.successors = set()
        """The tasks that a worker has started without asking."""
        self.last_end = self._ended_before_resume = 0.0
        """When the session's end was last committed."""
        self.client = None
        """The process that has last started a heartbeat."""
        self.sandboxes = Sandboxes(self.state, self._check)
        self.pools = PoolChecks(world, self.state, self._check)
        self._running = {}
        self._outcomes = {}
        """How each task's latest attempt has ended."""
        self._failures = Counter()
        """How many attempts of each task have failed by themselves, and no record has said so yet."""
        self._age_when_stopped = {}
        self._has_outputs = set()
        self._finished = set()
        """The tasks whose success has been committed."""
        self._written = {}
        """The tasks whose success has only been written, with the pilot whose node must not crash before it commits."""
        self._reported = {}
        """Those whose success a job has committed to its own journal only, with the job's number."""
        self._job_readers = {}
        self._requests, self._answers = {}, Counter()
        self._canceled, self._session_is_canceled = set(), False
        self._added, self._submitted = set(), set()
        self._past = set()
        """The tasks that were there when a submit last resumed the session."""
        self._jobs_since_resume = 0
        self._pilots = {}
        """By their jobs' numbers."""
        self._inbox_read = 0.0
        """When the latest pilot started that has committed its first step."""

    @property
    def has_running_tasks(self):
        return bool(self._running)

    def on_submitted(self, job):
        self._check(job.number not in self._submitted, f"job {job.number} is submitted twice")
        self._submitted.add(job.number)
        self.pools.on_submitted(job)

    def on_pilot_started(self, pilot):
        number = pilot.number
        others = [self.state.jobs[n - 1] for n, each in self._pilots.items() if each.is_in_its_loop]
        # One whose job has been given up may come this far if it has pools, since it commits nothing to the session.
        jobs = [
            self.state.jobs[number - 1],
            *(job for job in others if job.ended is None or job.size is None),
        ]
        if len(jobs) > 1:
            self._check(all(job.size for job in jobs), "two pilots run at once")
            self._world.faults.note("jobs side by side")
        self._pilots[number] = pilot
        self.pools.on_pilot_started()

    def is_at_work(self, job):
        """Returns whether this job's pilot is alive, has not been given up, and has not recorded the job's end."""
        pilot = self._pilots.get(job)
        is_alive = pilot and pilot.is_in_its_loop and not pilot.is_given_up
        return bool(is_alive and self.state.jobs[job - 1].ended is None)

    def on_start(self, attempt, job):
        uid, limit = attempt.uid, attempt.task.spec.limit
        self._check(uid not in self._running, f"{uid} runs beside its replacement")
        has_finished = uid in self._finished or uid in self._written or uid in self._reported
        self._check(not has_finished, f"{uid} has finished, and runs again")
        self._running[uid] = attempt
        if limit:
            copies = sum(each.task.spec.limit == limit for each in self._running.values())
            self._check(copies <= limit.most, "more copies run than max_running allows")
        self.pools.on_start(attempt, job)
        self.sandboxes.on_start(attempt.task)
        self._outcomes.pop(uid, None)
        self._has_outputs.discard(uid)

    def on_stop(self, attempt, age):
        self._age_when_stopped[attempt.uid] = max(age, self._age_when_stopped.get(attempt.uid, 0))

    def on_end(self, attempt, outcome):
        del self._running[attempt.uid]
        self.sandboxes.on_end(attempt.uid, outcome == "succeeded")
        self._outcomes[attempt.uid] = outcome
        self._failures[attempt.uid] += outcome == "failed"

    def on_staged(self, task):
        if task.due:
            self._has_outputs.add(task.spec.uid)

    def on_written(self, pilot, batch):
        self._written.update((record.uid, pilot) for record in batch if _is_success(record))

    def on_report(self, directory):
        """Reads what a job has committed to its own journal. No crash excuses the loss of that."""
        number = next(job.number for job in self.state.jobs if job.directory == directory)
        if number not in self._job_readers:
            disk = TrueDisk(self._world.files)
            self._job_readers[number] = JournalReader(self._world.directory / directory, disk=disk)
        for record in filter(_is_success, self._job_readers[number].read()):
            self._written.pop(record.uid, None)
            if self.state.tasks[record.uid].holder == number:
                self._reported[record.uid] = number

    def forgive_uncommitted(self, node):
        """Allows those tasks to run again whose success this node has written, but not committed."""
        self._written = {uid: pilot for uid, pilot in self._written.items() if pilot.process.node is not node}

    def on_posted(self, request, node):
        key = request.sender, request.number
        self._check(key not in self._requests, f"two requests are {key}")
        self._requests[key] = request.message, node, self._world.timeline.now

    def on_commit(self):
        for batch in self.reader.batches():
            for record in batch.records:
                self._world.log("committed", record)
                self._check_record(record)
                self.reader.apply(record, batch, self.state)
        self._check(not self.reader.missing, "a part of the committed journal is not there")

    def check_answers(self, lag, crashed_nodes):
        """Checks that each request has its answer, unless it came too late for the last job or was lost in a crash."""
        for key, (_, node, posted) in self._requests.items():
            if posted + lag < self._inbox_read and node not in crashed_nodes:
                self._check(self._answers[key] == 1, f"request {key} has no answer")

    def check_submitted(self, message, pipeline):
        """Checks that the pipeline that `submit` has reported is committed, and has its task."""
        names = [task.spec.name for task in self.state.pipelines[pipeline.uid].stages[0].tasks]
        self._check(names == [task.name for task in message.tasks], f"{pipeline.uid} is another's submit")

    def check_state(self, state, position, what):
        """Checks that a state equals the replay of the journal up to its position."""
        found, replayed = everything(state), self.state  # Others may commit while a summary is loaded.
        if position != self.reader.position:
            reader = JournalReader(self._world.directory, disk=TrueDisk(self._world.files))
            batches = reader.batches_up_to(Extent(position.segment, position.offset))
            replayed = SessionState(record for batch in batches for record in batch.records)
        self._check(found == everything(replayed), f"{what} differs from the replay")

    def _check(self, holds, what):
        if not holds:
            self._fail(what)

    def _check_record(self, record):
        if _is_success(record):
            self._check(self._outcomes.get(record.uid) == "succeeded", f"false DONE: {record.uid}")
            self.sandboxes.check_success(self.state.tasks[record.uid])
            self._finished.add(record.uid)
            self._written.pop(record.uid, None)
            self._reported.pop(record.uid, None)
        chain_checks.before_record(self._world, record)
        self.pools.on_record(record)
        kind = type(record)
        if kind is records.TaskStarted:
            # A job that holds it may not have heard of the cancel yet.
            if not (record.uid in self.successors or self.state.tasks[record.uid].holder):
                self._check_not_canceled(record.uid)
            self._check_start(self.state.tasks[record.uid])
            self._check(record.uid not in self._past, f"{record.uid} runs again because of a submit")
        elif kind is records.TasksAssigned:
            for uid in record.uids:
                if not self.state.tasks[uid].attempts or self.state.jobs[record.job - 1].heard:
                    self._check_not_canceled(uid)
        elif kind is records.TasksRecalled:
            self._world.faults.note("recalled task")
        elif kind is records.CoordinatorMoved:
            self._on_role_moved(record)
        elif kind is records.TaskEnded or kind is records.TaskRetried:
            self._check_end(record, self.state.tasks[record.uid])
        elif kind is records.RequestAnswered:
            self._check_answer(record)
        elif kind is records.PipelineAdded:
            self._check(record.pipeline.uid not in self._added, f"{record.pipeline.uid} is added twice")
            self._added.add(record.pipeline.uid)
            if record.pipeline.submitted:
                [task] = record.pipeline.stages[0].tasks
                self._check(task.name not in self._added, f"{task.name} is applied twice")
                self._check(task.uid not in self.state.tasks, f"two tasks are {task.uid}")
                self._added.add(task.name)
        elif kind is records.JobRequested:
            self._jobs_since_resume += 1
            is_allowed = self.state.pools or self._jobs_since_resume <= self._world.config.max_allocations
            self._check(is_allowed, "one job too many")
            most = self._world.config.max_failures
            self._check(not 0 < most <= self.state.failures, "a job is requested after max_failures")
            self._check(not self._session_is_canceled, "a job is requested after a cancel")
        elif kind is records.JobWithdrawn:
            self._jobs_since_resume -= 1
        elif kind is records.NodesReady:
            self._inbox_read = self._pilots[record.job or len(self.state.jobs)].job.started
        elif kind is records.JobEnded:
            self._check_nothing_is_lost(record.job or len(self.state.jobs))
            # A larger one takes its place.
            if self.state.ended is None and not self.state.pools and record.cause.kind == "canceled":
                self._check(self.state.job.started is None, "a job that has started is replaced")
                self._jobs_since_resume -= 1
        elif kind is records.SessionEnded:
            self.last_end = self._world.timeline.now
            wanted = {uid for uid, task in self.state.tasks.items() if task.cause != LEFT_OUT}
            is_whole = self._finished >= wanted - {SERVICE}
            self._check(is_whole or record.state != DONE, "false DONE: the session")
        elif kind is records.SessionResumed:
            self._on_resumed(record)
        elif kind is records.WorkflowRevised:
            self._on_revised(record)

    def _check_not_canceled(self, uid):
        self._check(not (self._session_is_canceled or uid in self._canceled), f"{uid} starts after a cancel")

    def _check_nothing_is_lost(self, job):
        lost = [uid for uid, pilot in self._written.items() if pilot.number == job]
        lost += (uid for uid, number in self._reported.items() if number == job)
        self._check(not lost, f"the success of {lost} is lost")

    def _on_role_moved(self, record):
        job = self.state.role and self.state.role.job
        if job and job != record.job and self.state.jobs[job - 1].ended is None:
            is_alive = self._pilots[job].process.is_alive
            self._world.faults.note(f"role taken from a {'living' if is_alive else 'dead'} pilot")

    def _on_revised(self, record):
        listed = record.listed_uids()
        written = {uid for uid, task in self.state.tasks.items() if not task.stage.pipeline.spec.submitted}
        gone = (written - listed).union(*record.reruns.values())
        self.sandboxes.on_revised(gone)
        self._finished -= gone
        self._canceled -= gone
        self._past = set()
        for uid in gone:
            del self._failures[uid]
            self._age_when_stopped.pop(uid, None)

    def _check_start(self, task):
        spec, before = task.spec, self._tasks_before(task)
        self._check(all(each.ended is not None for each in before), f"{spec.uid} starts too early")
        stages = task.stage.pipeline.stages
        for stage in stages[: stages.index(task.stage)]:
            is_over = all(each.state in FINAL for each in stage.tasks)
            is_called_back = stage.called_back or not stage.spec.callback
            self._check(is_over and is_called_back, f"{spec.uid} starts before its stage's turn")
        self._check(not self._has_to_be_skipped(task), f"{spec.uid} starts, and should have been skipped")
        if spec.limit:
            tasks = self.state.tasks.values()
            copies = sum(each.state == RUNNING and each.spec.limit == spec.limit for each in tasks)
            self._check(copies < spec.limit.most, f"{spec.uid} starts beyond its max_running")

    def _tasks_before(self, task):
        uids = {uid for each in task.spec.after for uid in self.state.groups.get(each.group, [each.group])}
        return [self.state.tasks[uid] for uid in uids if uid in self.state.tasks]

    def _has_to_be_skipped(self, task):
        before = self._tasks_before(task)
        if any(each.spec.fatal and each.state == FAILED for each in before):
            return True
        if task.spec.at_least is not None:
            return sum(each.state == DONE for each in before) < task.spec.at_least
        has_lost_one = any(each.state in (FAILED, CANCELED) for each in before)
        return has_lost_one and self._world.config.on_failure != "continue"

    def _check_end(self, record, task):
        uid, cause = record.uid, record.end.cause
        if (
            cause
            and cause.kind == "skipped"
            and task.stage in task.stage.pipeline.stages[: task.stage.pipeline.opened]
        ):
            self._check(self._has_to_be_skipped(task), f"{uid} is skipped for no reason")
        if uid == SERVICE:
            return
        if cause is None:
            self._check(
                uid in self._has_outputs or not task.spec.outputs, f"false DONE: {uid} has no outputs"
            )
        elif cause.kind in _OWN_FAILURES:
            self._check(self._failures[uid], f"{uid} was cut off, and counts as failed")
            self._failures[uid] -= 1
        elif cause.kind in ("timeout", "stalled"):
            spec = task.spec_as_run
            allowed = spec.timeout if cause.kind == "timeout" else spec.stall_timeout
            self._check(
                self._age_when_stopped.get(uid, allowed) > allowed - 0.01, f"false {cause.kind}: {uid}"
            )

    def _check_answer(self, record):
        key = record.sender, record.number
        self._answers[key] += 1
        self._check(key in self._requests, f"request {key} is answered, and was never sent")
        self._check(self._answers[key] == 1, f"request {key} is answered twice")
        message, _, posted = self._requests[key]
        if isinstance(message, Update):
            is_applied = [spec.uid in self._added for spec in message.added]
            self._check(set(is_applied) <= {not record.refusal}, f"request {key} and its answer disagree")
        elif isinstance(message, Cancel) and not record.refusal:
            self._check(posted >= self._ended_before_resume, f"the old cancel {key} hits a resumed session")
            self._session_is_canceled |= message.uids is None
            self._canceled.update(message.uids or ())

    def _on_resumed(self, record):
        self._jobs_since_resume, self._session_is_canceled = 0, False
        self._ended_before_resume = self.last_end
        self._past = self.state.tasks.keys() - {SERVICE} if record.only_new else set()
        if record.retry_failed:
            self._canceled.clear()
            # One whose outputs could not be staged has failed, and the user asks for it again.
            failed = (task for task in self.state.tasks.values() if task.state in (FAILED, CANCELED))
            self._finished -= {task.spec.uid for task in failed if not task.cut_off}


def _is_success(record):
    """Returns whether a record says that a task's command has done its work."""
    if type(record) is records.OutputsDue:
        return record.end.cause is None
    return type(record) is records.TaskEnded and record.state == DONE and record.uid != SERVICE
