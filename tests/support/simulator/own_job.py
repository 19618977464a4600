"""Plays a batch job of the user's own, whose script is `ensemble join`."""

import contextlib
from unittest.mock import Mock, patch

from msgspec.structs import replace

from ensemble.client import joining
from ensemble.model.job import JobHandle
from tests.support.simulator.batch_system import BatchJob, number_in
from tests.support.simulator.commands import Command
from tests.support.simulator.pilot import Pilot


@contextlib.contextmanager
def without_real_files():
    """Spares a join that resumes the session the copy of the code, and the look for links to mend."""
    with patch.multiple(joining, relocation=Mock(), snapshot=Mock(), runner=Mock()):
        yield


def submit_own_job(world):
    """Queues a job like those of some pool, which may offer itself only to that pool."""
    config, random = world.config, world.random
    settings = random.choice(config.pools.pools).settings if config.pools else config.job_settings
    request = replace(settings.job, nodes=random.randint(1, 2), minutes=random.choice([1, 20]), mark="own")
    settings = replace(settings, job=replace(request, min_nodes=0, min_minutes=0))
    world.batch_system.enqueue(lambda handle: OwnJob(world, handle, settings), settings.job)


class _Joining(joining.Joining):
    """Is the real one, without the planning."""

    def __init__(self, client, pool, settings):
        self._client, self._pool, self._settings = client, pool, settings
        self._session, self._state, self._host = client.session, client.state, client.session.host
        self._config = client.session.config()


class OwnJob(BatchJob):
    """Lasts as long as its command does. It has no `number` until that has started a pilot."""

    is_own = True

    def __init__(self, world, handle, settings):
        super().__init__(world, handle, None, settings.job)
        self._settings, self._command = settings, None
        self._pool = world.random.choice(["", settings.job.queue])

    def may_run(self, spec):
        return not self._pool or super().may_run(spec)

    def start_pilot(self, script):
        self.number = number_in(self._world, script)
        self.pilot = Pilot(self._world, self, self._command.process.node)
        self.pilot.process.on_exit.append(self._after_the_pilot)
        self._world.faults.note("joined job")
        return JobHandle("local", self.pilot.process.id)

    def _run_script(self, node):
        def join(command):
            joined = _Joining(command.open(), self._pool, self._settings)
            if job := joined.start(command.signals.stop):
                joined.await_the_end(job, command.signals)

        self._command = self._world.add_command(Command(self._world, node, join, job=self.handle))
        self._command.process.on_exit.append(self._after_the_command)

    def _signal(self, cause):
        self._command.signals.terminated = True
        if self.pilot:
            super()._signal(cause)

    def _kill_all(self):
        self._command.process.end()
        if self.pilot:
            super()._kill_all()

    def _after_the_pilot(self):
        if self.phase == "running" and not self.pilot.process.has_crashed:
            self._put("exit", b"%d\n" % self.pilot.exit_status)

    def _after_the_command(self):
        random = self._world.random
        if self.phase != "running":
            return
        if self._command.process.has_crashed:
            self._timeline.after(random.uniform(1, 70), self.stop, "node_lost")
        elif self.pilot and self.pilot.process.is_alive:
            self.stop("canceled")
        else:
            self._timeline.after(random.choice([0, 0.1, 6]), self._finish)
