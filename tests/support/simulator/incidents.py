"""Makes the faults happen that can come at any step of any process. See `faults.EVENTS`."""

import math

from greenlet import getcurrent

from tests.support.simulator.commands import Command


def strike(world, kind):
    """Has a fault of this kind happen now, if there is anything for it to strike."""
    pilots = [job.pilot for job in world.batch_system.live_jobs() if job.pilot and not job.ending]
    working = [
        each for each in pilots if each.is_in_its_loop and each.process.frozen_until <= world.timeline.now
    ]
    if kind in _ON_A_PILOT and not working:
        return
    if kind == "scancel" and not world.batch_system.live_jobs():
        return
    world.faults.events_left -= 1
    world.faults.note(kind)
    if kind in _ON_A_PILOT:
        _ON_A_PILOT[kind](world, _one_of(world, working))
    else:
        _OTHERS[kind](world)


def _one_of(world, candidates):
    return world.random.choice(candidates) if len(candidates) > 1 else candidates[0]


def _lose_a_node(world, pilot):
    if pilot.workers.is_connected and (others := pilot.workers.nodes[1:]):
        pilot.workers.lose(world.random.choice(others))


def _change_the_limit(world, pilot):
    pilot.job.set_limit(world.timeline.now + world.random.choice([1, 13, 40, 600]))


def _jump(world):
    getcurrent().process.node.clock_error += world.random.choice([-3600, -30, -1, 1, 30, 3600])


def _fill_the_disk(world):
    files, random = world.files, world.random
    files.room, files.reports_late = random.choice([0, 0, random.randrange(900)]), random.random() < 0.3
    world.timeline.after(random.choice([0.01, 1, 10, 100]), setattr, files, "room", math.inf)


def _interrupt(world):
    for command in [each for each in world.commands if each.process.role in ("run", "resume")][-1:]:
        command.signals.interrupt()
        command.process.threads[0].wake()


def _submit(world):
    for _ in range(world.random.choice([1, 1, 3])):
        world.start_command(Command.submit)


_ON_A_PILOT = {
    "frozen pilot": lambda world, pilot: pilot.freeze(world.random.choice([5, 50, 80, 200])),
    "suspension": lambda world, pilot: pilot.suspend(world.random.choice([2, 70, 700])),
    "preemption": lambda world, pilot: pilot.job.preempt(world.random.choice([0, 14, 40])),
    "lost node": _lose_a_node,
    "changed limit": _change_the_limit,
}
_OTHERS = {
    "killed process": lambda world: world.kill(getcurrent().process),
    "crashed node": lambda world: world.crash(getcurrent().process.node),
    "stalled call": lambda world: getcurrent().pause(world.random.choice([1, 10, 100, 500])),
    "scancel": lambda world: _one_of(world, world.batch_system.live_jobs()).stop("canceled"),
    "clock jump": _jump,
    "full disk": _fill_the_disk,
    "Ctrl-C": _interrupt,
    "cancel": lambda world: world.start_command(Command.cancel),
    "cancel of tasks": lambda world: world.start_command(Command.cancel_tasks),
    "rival resume": lambda world: world.start_command(Command.resume, world.random.random() < 0.3),
    "submit": _submit,
    "status": lambda world: world.start_command(Command.status),
}
