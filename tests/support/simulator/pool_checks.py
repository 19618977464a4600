"""Holds the jobs that the batch system really has against the pools and the journal of a session with pools."""

from ensemble.journal import records
from ensemble.model.states import WAITING
from ensemble.scheduler.idle_job import IdleJob
from ensemble.scheduler.rules import Rules
from tests.support.simulator.pools import NODES

_LOOK_SECONDS = 40
_IDLE_SECONDS = 200
"""Ample for the role to move, the batch system to be asked, and a task to be recalled and assigned."""
_LEAVING_SECONDS = 300
_DELAYS = ("stalled call", "frozen pilot", "suspension", "full disk", "clock jump")
"""The faults after which anything may take longer."""
_UNSEEN_SECONDS = 30
"""How much longer than its records say a dead job may have held its nodes, apart from a crash."""
_COMMIT_SECONDS = 2
"""The same for a pilot that has recorded its end, and has yet to commit that."""


class PoolChecks:
    """Is a part of `Truth`, and `state` is what is committed. Jobs without pools pass all its checks."""

    def __init__(self, world, state, check):
        self._world, self._state, self._check = world, state, check
        self._ended_at = {}
        """By number, when each job's end was committed."""
        self._idle_since = {}
        """By pilot and task, since when the one could have run the other."""
        self._is_looking = False

    def on_submitted(self, new):
        """Checks a job that has just been put into the queue."""
        state = self._state
        job = self._recorded(new)
        if job is None or job.size is None or job.ended is not None or not state.pools:
            return
        self._check(new.request.queue == job.pool, f"job {job.number} is sent to another pool's queue")
        # One that has been given up runs nothing, and exits as it starts.
        jobs = [each for each in self._world.batch_system.submitted() if not self._is_void(each)]
        rivals = [each for each in jobs if each.request.queue == job.pool and self._takes_a_place(each)]
        pool = state.pools.named(job.pool)
        self._check(len(rivals) <= pool.max_jobs, f"job {job.number} is beyond its pool's max_jobs")
        if (budget := state.pools.max_node_hours) and not self._has_had("changed limit", "clock jump"):
            seconds = sum(map(self._most_node_seconds, jobs))
            self._check(seconds <= 3600 * budget + 1e-3, f"job {job.number} could pass max_node_hours")

    def on_pilot_started(self):
        if not self._is_looking:
            self._look()

    def on_start(self, attempt, batch_job):
        """Checks an attempt that really starts."""
        spec, job = attempt.task.spec, self._state.jobs[batch_job.pilot.number - 1]
        if job.size is None:
            return
        self._check(job.ended is None, f"{spec.uid} starts in a job whose end is recorded")
        self._check(self._state.tasks[spec.uid].holder == job.number, f"{spec.uid} starts without an order")
        self._check(batch_job.may_run(spec), f"{spec.uid} runs outside its pool")

    def on_record(self, record):
        if not self._state.pools:
            return
        if type(record) is records.JobEnded:
            number = record.job or len(self._state.jobs)
            self._ended_at[number] = self._world.timeline.now
            for job in self._world.batch_system.live_jobs():
                is_at_work = job.pilot and job.pilot.number == number and job.pilot.workers.running
                self._check(not is_at_work, f"the end of job {number} is recorded while its tasks run")
        elif type(record) is records.SessionEnded:
            self._check(not self._state.live_jobs, "the session ends before its jobs")
            for job in self._world.batch_system.submitted():
                is_known = job.number in self._ended_at and self._recorded(job).handle
                self._check(
                    not (is_known and job.phase == "queued"), f"job {job.number} is left in the queue"
                )

    def on_left(self, job):
        """Checks a job that leaves the batch system."""
        if (
            job.pilot is None
            or job.pilot.number not in self._ended_at
            or self._has_had(*_DELAYS, "crashed node")
        ):
            return
        stayed = self._world.timeline.now - max(job.started, self._ended_at[job.pilot.number])
        self._check(stayed < _LEAVING_SECONDS, f"job {job.number} keeps its nodes after its end")

    def on_departure(self, pilot):
        """Checks that the last pilot, if nothing has hindered it, leaves a session that has ended or has a job."""
        world, state, job = self._world, self._state, pilot.job
        others = [each for each in world.batch_system.jobs.values() if each is not job]
        if not state.pools or state.ended is not None or world.commands or job.ending or not pilot.number:
            return
        # Nobody can tell at once that a job or a submitter has died.
        recently = max(job.started, world.timeline.now - _IDLE_SECONDS)
        is_last = all(each.ended is not None and each.ended < recently for each in others)
        is_hindered = self._has_had(*_DELAYS, "silent batch system", "error in the pilot")
        is_claimed = any(
            world.files.find(world.directory / f"{each.directory}/claim") for each in state.live_jobs
        )
        may_submit = job.request.submit_from_jobs and not world.site.jobs_lack_sbatch
        is_refused = self._has_had("limit on jobs", "refused submission", "unconfirmed submission")
        if is_last and may_submit and not (is_hindered or is_claimed or is_refused):
            has_had_a_client = world.truth.client is not None and self._has_had("crashed node")
            self._check(has_had_a_client, "the last job leaves, and the session has neither a job nor an end")

    def _look(self):
        """Checks now and then that no pilot stays idle beside a task that it could run."""
        world, now = self._world, self._world.timeline.now
        pilots = [job.pilot for job in world.batch_system.live_jobs() if job.pilot and not job.ending]
        self._is_looking = bool(pilots)
        if pilots:
            world.timeline.after(_LOOK_SECONDS, self._look)
        if not self._state.pools or self._has_had(*_DELAYS):
            return
        idle = [each for each in pilots if each.is_in_its_loop and not each.workers.running]
        pairs = ((pilot, task) for pilot in idle for task in self._tasks_for(pilot))
        self._idle_since = {pair: self._idle_since.get(pair, now) for pair in pairs}
        for (pilot, (uid, _)), since in self._idle_since.items():
            is_overdue = now > since + _IDLE_SECONDS + 4 * world.longest_lag
            self._check(not is_overdue, f"job {pilot.job.number} stays idle, and {uid} waits")

    def _tasks_for(self, pilot):
        """Yields the uid and the attempts of each task that no living job has, and that this one could start."""
        state, job = self._state, pilot.job
        living = {each.pilot.number for each in self._world.batch_system.live_jobs() if each.pilot}
        # An edit waits for the tasks of a job that is dead, and is still in the batch system.
        if any(each.pilot and not each.pilot.is_in_its_loop for each in self._world.batch_system.live_jobs()):
            return
        kept = pilot.workers.nodes[: state.jobs[pilot.number - 1].shrinks_to or None]
        nodes = IdleJob(dict.fromkeys(kept, NODES[job.request.queue]), Rules())
        for task in state.unfinished_tasks():
            spec = task.spec
            is_free = task.holder not in living if task.holder else task.state == WAITING
            is_plain = not (spec.limit or spec.duration or spec.recipe.checkpoint_signal)
            if is_free and is_plain and job.may_run(spec) and nodes.fits(spec.shape):
                yield spec.uid, task.attempts

    def _recorded(self, job):
        """Returns a batch job as the journal has it. That has no successor which has not taken over."""
        if isinstance(job.number, int):
            return self._state.jobs[job.number - 1]
        return next((each for each in self._state.jobs if each.handle == job.handle), None)

    def _is_void(self, job):
        recorded = self._recorded(job)
        return recorded is None or (recorded.ended is not None and recorded.started is None)

    def _takes_a_place(self, job):
        """Returns whether a job counts for `max_jobs`. One that is queued ahead does not, nor one that is leaving."""
        before = self._world.batch_system.jobs.get(job.request.after)
        is_queued_ahead = before is not None and before.phase != "ended"
        return job.phase != "ended" and not is_queued_ahead and not (job.pilot and job.pilot.is_over)

    def _most_node_seconds(self, job):
        """Returns what a job has cost or can cost, but for the time that no record could show."""
        if job.phase == "queued":
            return job.request.nodes * 60 * job.request.minutes
        if job.pilot is None or self._recorded(job).size is None:
            return 0
        if self._recorded(job).ended is None:
            return job.pilot.node_seconds(at_most=job.pilot.is_in_its_loop)
        unseen = len(job.nodes) * (_COMMIT_SECONDS if job.pilot.has_returned else _UNSEEN_SECONDS)
        return max(0, job.pilot.node_seconds() - unseen)

    def _has_had(self, *kinds):
        return any(self._world.faults.counts[kind] for kind in kinds)
