"""Plays a random session that has every kind of record, through the real core."""

import random

from msgspec.structs import replace

from ensemble.journal import records
from ensemble.journal.queries import ended_early
from ensemble.model.attempt import Usage
from ensemble.model.cause import Cause
from ensemble.model.results import ResultRule, Results
from ensemble.model.task import FilePlace, RunningLimit, Transfer
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Request, Update
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import after, node, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, OUT_OF_MEMORY, Fate

_COPY = (Transfer("copy", FilePlace("origin", "a"), FilePlace("task", "a")),)
_SPECIAL = (
    {"retries": 2, "retry_pause": 4},
    {"retries": 2, "retry_pause": 4},
    {"inputs": _COPY},
    {"outputs": _COPY},
    {"duration": 45},
    {"colocate": "x"},
    {"exclusive": True},
    {"ranks": 5},
    {"limit": RunningLimit("entry", 1)},
    {"retries": 2, "memory_mb": 600, "retry_memory": 2},
    {"cores": 2, "memory_mb": 900},
)


def random_session(seed, name="played"):
    """Returns the simulation, once its session has been through up to three jobs."""
    chance = random.Random(seed)

    def some_tasks(number):
        return [chance.choice(_SPECIAL) if chance.random() < 0.3 else {} for _ in range(number)]

    def make_stage(stage_name, kinds, callback=False):
        tasks = (task(chance.choice([f"t{i}", f"t{i}", "same", ""]), **kind) for i, kind in enumerate(kinds))
        return stage(stage_name, *map(with_after, tasks), callback=callback)

    groups, earlier = {}, []

    def with_after(spec):
        if seed % 4 > 1 and len(earlier) > 3 and chance.random() < 0.3:
            awaited = after(*chance.sample(earlier, chance.choice([1, 3])), groups=groups)
            spec = replace(spec, after=awaited, at_least=chance.choice([None, 1]))
        earlier.append(spec)
        return spec

    # Most pipelines are alike, as those of a sweep are.
    first, second = some_tasks(1), some_tasks(2)
    made = [
        pipeline(f"p{i}", make_stage(f"prepare-{i}" if seed % 2 else "", first), make_stage("solve", second))
        for i in range(chance.choice([3, 15]))
    ]
    made.insert(chance.randrange(3), pipeline("wide", make_stage("all", some_tasks(12))))
    for i in range(2):
        stages = (make_stage(f"cycle-{n}", some_tasks(2), callback=n < 2) for n in range(3))
        made.insert(chance.randrange(len(made)), pipeline(f"adaptive-{i}", *stages))
    if seed % 3 == 0:
        made.insert(0, replace(pipeline("services", stage("", task("server"))), services=True))

    def fate(started):
        seconds = 1000 if started.stage.pipeline.spec.services else chance.uniform(1, 12)
        usage = Usage(seconds * chance.choice([0.1, 1, 4]), chance.choice([100, 950]))
        if started.spec.retry_memory and started.attempts == 1:
            return Fate(seconds, OUT_OF_MEMORY, usage)
        return Fate(seconds, FAILURE if chance.random() < 0.15 else None, usage)

    def answer(held):
        ahead = held.stages[held.begun :]
        kept = tuple(each.spec.uid for each in ahead if chance.random() < 0.6)
        dropped = [each.spec for s in ahead if s.spec.uid not in kept for each in s.tasks]
        return Update(
            revised={held.spec.uid: (*kept, make_stage("extra", some_tasks(1)))},
            added=(pipeline("moved", stage("here", *dropped)),) if dropped else (),
            suspended={chance.choice(made).uid: chance.random() < 0.3},
            failed={held.spec.uid: Cause("exit", "it raised")} if chance.random() < 0.15 else {},
            answered=held.spec.uid,
            groups=dict(groups),
        )

    def send(update):
        played.tell(Request("script", played.state.answered.get("script", 0) + 1, update))

    def meddle():
        state = played.state
        for uid in list(played.workers.staging):
            played.workers.end_staging(uid)
        played.tell()
        for held in [each for each in state.pipelines.values() if each.held][:1]:
            send(answer(held))
        if chance.random() < 0.1:
            send(Update(canceled=(chance.choice(list(state.tasks)),)))
        if chance.random() < 0.05:
            played.tell(events.NodeLost("n2"))

    on_failure = chance.choice(["continue", "stop_pipeline"])
    played = Simulation(made, fate, name, 1e9, groups=dict(groups), on_failure=on_failure)
    for _ in range(3):
        played.start(3, node(4, memory_mb=2000), Rules(max_launches=chance.choice([0, 1])), walltime=60)
        for _ in range(chance.randrange(2, 9)):
            played.run(3)
            meddle()
        if played.state.ended is None:  # Its pilot dies, and a further job may be allowed.
            cause = Cause("node_lost", "the pilot's node was lost")
            played.record(*ended_early(played.state, played.now, cause, chance.choice([0, 9])))
        if played.state.ended is None:
            played.submit()
            continue
        for failed in [each for each in played.state.tasks.values() if each.state == "FAILED"][:1]:
            played.record(records.TaskRevised(played.now, replace(failed.spec, name="repaired")))
        for done in [each for each in played.state.tasks.values() if each.state == "DONE"][:1]:
            uid = done.spec.uid
            played.record(
                records.TaskDescribed(played.now, uid, (("n", "1"),), results=(ResultRule("e", "", "(.)"),)),
                records.ResultsTaken(played.now, uid, Results("rules", (("e", ("nan",)), ("f", 1.0)))),
            )
        played.resume(retry_failed=chance.random() < 0.5)
    return played
