"""Holds the reason that a reader gives against what the running core and its scheduler do, on random runs."""

import copy
import random
from collections import Counter

from ensemble.model.task import FilePlace, Transfer
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.scheduler.waiting import Waiting
from ensemble.summary.census import Census
from ensemble.views.waiting import Waits
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, node, task
from tests.support.simulator.workers import FAILURE, Fate

COPY = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)
KEPT = "there is room, but it is being kept for a task ahead in line"
AVOIDED = "there is room, but only on nodes that it avoids"


def random_run(seed):
    chance = random.Random(seed)
    pick = chance.choice
    tasks = [
        task(
            f"t{number}",
            ranks=pick([1, 1, 1, 2, 3, 6]),
            cores=pick([0, 1, 1, 2]),
            gpus=pick([0, 0, 0, 0.5, 1]),
            memory_mb=pick([0, 0, 400]),
            retries=pick([0, 3, 3]),
            retry_pause=pick([0.5, 6]),
            duration=pick([0] * 7 + [100]),
            colocate=pick([""] * 6 + ["x", "y"]),
            inputs=pick([()] * 15 + [COPY]),
        )
        for number in range(30)
    ]

    def fate(started):
        if "n0" in started.layout.node_names and seed % 2:
            return Fate(0.1, FAILURE)
        return Fate(chance.uniform(2, 20), FAILURE if chance.random() < 0.1 else None)

    rules = Rules(
        share_cores=pick([False, True]),
        uniform_nodes=pick([False, True]),
        max_launches=pick([0, 0, 1, 2]),
        max_launches_per_node=pick([0, 0, 1]),
        max_multi_node=pick([0, 0, 1]),
        node_local_mpi=pick([False, True]),
    )
    played = Simulation(bag(*tasks), fate, name=f"seed-{seed}")
    played.start(4, node(4, gpus=2, threads=pick([1, 2]), memory_mb=1000), rules, walltime=120)
    for step in range(12):
        yield played.run(chance.uniform(0, 6))
        if step == 5 and seed % 3 == 0:
            played.tell(events.NodeLost("n3"))


def starts_if_alone(core, waiting):
    """Returns whether a copy of the core's scheduler starts the task once all others have left the line."""
    ticket, alone = core._scheduler._waiting._tickets[waiting.index], Waiting(core._scheduler._rules)
    alone.add(ticket.task, ticket.line.shape, ticket.line.zone, ticket.bounds)
    scheduler = copy.copy(core._scheduler)
    scheduler._waiting, scheduler._drain, scheduler._opened = alone, None, set()
    scheduler._pool = copy.deepcopy(scheduler._pool, {id(each): each for each in scheduler.idle.hardware})
    scheduler._pool.reserve(())
    scheduler._running, scheduler._overtakers, scheduler._overtaker_heap = dict(scheduler._running), {}, []
    scheduler._changed = True
    return bool(scheduler.schedule())


def test_the_reason_is_what_holds_the_task_up_in_the_core():
    seen = Counter()
    for seed in range(12):
        for played in random_run(seed):
            core, state = played.core, played.state
            waits = Waits(Census(state), played.session.config(), played.now)
            tried = set()
            for waiting in (each for each in state.tasks.values() if each.state == "WAITING"):
                kind, message = waits.reason(waiting)
                where = seed, played.now - played.began, waiting.path, message
                seen[message if kind == "turn" else kind] += 1
                if waiting.spec.uid in core._walltime.deferred:
                    assert kind == "walltime", where
                elif kind == "walltime":
                    assert played.now + waiting.spec.duration > state.deadline, where
                elif waiting.spec.uid in core._staging:
                    assert kind == "staging", where
                elif leader := core._colocation.awaited_by(waiting):
                    # No record says whether a leader whose time has run out is still in line.
                    if waits.reason(leader).kind != "walltime":
                        assert message == f"it has to run beside {leader.path}, which has not started", where
                elif waiting.index not in core._queued:
                    assert kind == "retry_pause", where
                elif message not in tried:
                    tried.add(message)
                    assert kind in ("resources", "colocation", "launcher_cap", "turn"), where
                    assert starts_if_alone(core, waiting) == (message == KEPT), where
            for occupancy in waits.occupancies.values():
                assert Counter(occupancy.busy.free()) == Counter(core._scheduler.free())
                assert occupancy.job.set_aside == core._health.avoided
                seen["set aside"] += bool(core._health.avoided)
    kinds = "walltime", "staging", "colocation", "retry_pause", "resources", "launcher_cap"
    assert set(+seen) == {*kinds, KEPT, AVOIDED, "set aside"}
