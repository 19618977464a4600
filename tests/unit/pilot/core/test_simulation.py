"""Random workflows through the core, with faults of every kind, and the invariants checked at every step.

ENSEMBLE_SEEDS=100000 tries more seeds than the 400 of a normal run.
"""

import os
from collections import Counter
from itertools import count
from random import Random

import msgspec
import pytest

from ensemble.journal import records
from ensemble.journal.queries import ended_early, has_work
from ensemble.journal.records import Record
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.cause import Cause
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import FilePlace, PipelineSpec, StageSpec, TaskSpec, Transfer
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.pilot.core.policy import MOST_FREE_RETRIES, Policy
from ensemble.scheduler.rules import Rules
from ensemble.session.messages import Cancel, Request, Update
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores

SEEDS = int(os.environ.get("ENSEMBLE_SEEDS", "400"))
NODE = Topology(regular_cores(1, 2, 1))
COPY = (Transfer("copy", FilePlace("task", "a"), FilePlace("task", "b")),)
FAILURE, CANCEL = Cause("exit", "it failed"), Cause("canceled", "asked")
SUCCESSORS = [0]
FINAL = ("DONE", "FAILED", "CANCELED")


def facts(state):
    tasks = [
        (uid, t.state, t.cause, t.layout, t.all_attempts, t.ended, t.failed_attempts, t.staged, t.due)
        for uid, t in state.tasks.items()
    ]
    pipelines = [(p.opened, p.begun, p.held, p.suspended, p.ended, p.cause) for p in state.pipelines.values()]
    return state.state, state.cause, +state.counts, tasks, pipelines


class World:
    """Plays the nodes, the client and the user."""

    def __init__(self, seed):
        self.random, self.numbers, self.now = Random(seed), count(), 1.0
        self.plain = self.chance(0.3)
        """Whether most tasks are short and alike, and so can be prefetched."""
        self.policy = Policy(self.random.choice(["continue", "stop_pipeline", "abort"]), 0, 3)
        pipelines = [self.pipeline() for _ in range(self.random.randint(1, 4))]
        if self.chance(0.2):
            service = TaskSpec("service", Shape((RankShape(),)), Recipe((Program("x"),)))
            pipelines.append(PipelineSpec("services", (StageSpec("all", (service,)),), services=True))
        self.journal = [records.PipelineAdded(0, pipeline) for pipeline in pipelines]
        self.finished = set()
        """The tasks whose success the journal holds."""
        self.told = []
        self.faults = 1.0
        self.growth = 6

    def chance(self, probability):
        return self.random.random() < probability

    def task(self):
        random, number = self.random, next(self.numbers)
        if self.plain and self.chance(0.9):
            return TaskSpec(f"t{number}", Shape((RankShape(),)), Recipe((Program("x"),)), retries=number % 2)
        return TaskSpec(
            f"t{number}",
            Shape((RankShape(random.choice([1, 1, 1, 2, 3, 5])),), priority=random.choice([0, 0, 1])),
            Recipe(
                (Program("x"),), checkpoint_signal=random.choice(["", "", "", "USR1"]), checkpoint_before=20
            ),
            fatal=self.chance(0.03),
            retries=random.choice([0, 0, 1, 3]),
            timeout=random.choice([0, 0, 9]),
            stall_timeout=random.choice([0, 0, 0, 7]),
            duration=random.choice([0, 0, 0, 30]),
            inputs=COPY * self.chance(0.3),
            outputs=COPY * self.chance(0.3),
            stage_on_error=self.chance(0.5),
            colocate=random.choice(["", "", "", "label", f"t{number + random.randint(-3, 3)}"]),
            exclusive=self.chance(0.1),
        )

    def stage(self):
        tasks = tuple(self.task() for _ in range(self.random.randint(1, 16 if self.plain else 4)))
        return StageSpec(f"s{next(self.numbers)}", tasks, callback=self.chance(0.3))

    def pipeline(self):
        return PipelineSpec(
            f"p{next(self.numbers)}", tuple(self.stage() for _ in range(self.random.randint(1, 3)))
        )

    def allocation(self):
        self.journal.append(records.JobRequested(self.now, len(SessionState(self.journal).jobs) + 1, ""))
        self.journal.append(records.PilotStarted(self.now, "host", self.now + self.random.choice([60, 1e6])))
        self.core = PilotCore(SessionState(self.journal), self.policy)
        self.state, self.running, self.staging, self.stopped = self.core.state, {}, [], set()
        self.nodes = [f"n{i}" for i in range(3 if self.faults == 0 else self.random.randint(2, 4))]
        self.has_client, self.prefetched = True, {}
        self.tell(events.NodesJoined(dict.fromkeys(self.nodes, NODE), Rules()))
        for _ in range(3000):
            if self.core.has_ended:
                assert not (self.running or self.staging or self.prefetched), (
                    "the session has ended around a live task"
                )
                return None
            if self.chance(0.01 * self.faults):
                return self.crash()
            self.now += self.random.random() / (200 if self.plain else 1)
            news = []
            for _ in range(self.random.choice([1, 1, 2, 4])):
                news += list(self.happen(news))
            self.tell(*news)
        pytest.fail("the run does not end")

    def crash(self):
        """The pilot dies, perhaps in the middle of a write."""
        del self.journal[self.random.choice([self.before_step, len(self.journal)]) :]
        state = SessionState(self.journal)
        self.finished = {
            uid for uid in self.finished if state.tasks[uid].due or state.tasks[uid].state == "DONE"
        }
        if state.ended is None:
            self.journal += ended_early(state, self.now, Cause("pilot", "it died"), 3)

    def happen(self, told):
        """`told` is what has happened already in this step."""
        random, state = self.random, self.state
        roll = random.random() / self.faults if self.faults else 1
        held = [pipeline for pipeline in state.pipelines.values() if pipeline.held and self.has_client]
        busy = [uid for uid in self.running if uid != "service" or uid in self.stopped]
        if roll < 0.02 and self.nodes:
            node = self.nodes.pop(random.randrange(len(self.nodes)))
            self.prefetched = {uid: where for uid, where in self.prefetched.items() if where != node}
            yield events.NodeLost(node)
        elif roll < 0.05:
            yield Request(
                f"user{next(self.numbers)}", 1, Cancel("asked", (random.choice([*state.tasks, "unknown"]),))
            )
        elif roll < 0.055:
            yield events.StopRequested(random.choice([CANCEL, Cause("walltime", "time is up")]))
        elif roll < 0.06:
            self.has_client = False
            yield events.ClientGone()
        elif roll < 0.16 and self.told:
            late = random.choice(self.told)
            # The controller knows which attempt a report is about, and drops one for an earlier attempt.
            live = (
                *self.running,
                *self.staging,
                *self.prefetched,
                *(getattr(each, "uid", "") for each in told),
            )
            if getattr(late, "uid", None) not in live:
                yield late
        elif held and self.chance(0.5):
            yield self.answer(random.choice(held))
        elif self.staging and self.chance(0.5):
            uid = self.staging.pop(random.randrange(len(self.staging)))
            yield events.Staged(uid, "no such file" if self.chance(0.1 * self.faults) else None)
        elif self.prefetched and (not busy or self.chance(0.1)):
            del self.prefetched[uid := random.choice(list(self.prefetched))]
            self.stopped.discard(uid)
            yield events.TaskReturned(uid)
        elif busy:
            uid = random.choice(busy)
            if self.chance(0.1):
                yield events.TaskActive(uid)
            else:
                layout = self.running.pop(uid)
                failed = self.chance(0.8 if uid in self.stopped else 0.2 * self.faults)
                successors = [each for each, node in self.prefetched.items() if node == layout.node_of(0)]
                task, successor = state.tasks[uid], None
                if (
                    successors
                    and not failed
                    and task.spec.shape == state.tasks[successors[0]].spec.shape
                    and uid != "service"
                ):
                    del self.prefetched[successor := successors[0]]
                    assert successor not in self.running and successor not in self.finished
                    self.running[successor] = layout
                    SUCCESSORS[0] += 1
                self.stopped.discard(uid)
                yield events.TaskExited(
                    uid, AttemptEnd(int(failed), FAILURE if failed else None), successor=successor, seconds=1
                )
        elif not (held or self.staging or told):
            assert self.core.next_timer is not None, "the run would hang"
            self.now = max(self.now, self.core.next_timer)

    def answer(self, caller):
        random, update = self.random, {"answered": caller.spec.uid}
        others = [p for p in self.state.pipelines.values() if not p.spec.services]
        if self.growth and self.chance(0.5):
            self.growth -= 1
            changed = random.choice(others)
            kept = [s.spec.uid for s in changed.stages[max(0, changed.begun - 1) :] if self.chance(0.8)]
            update["revised"] = {changed.spec.uid: (*kept, self.stage())}
            update["added"] = (self.pipeline(),) if self.chance(0.3) else ()
        if self.chance(0.3 * self.faults):
            update["suspended"] = {random.choice(others).spec.uid: self.chance(0.5)}
        if self.chance(0.1 * self.faults):
            update["failed"] = {random.choice(others).spec.uid: Cause("exit", "it raised")}
        return Request("script", self.state.answered.get("script", 0) + 1, Update(**update))

    def tell(self, *news):
        self.told += [each for each in news if isinstance(each, events.TaskExited | events.Staged | Request)]
        self.before_step = len(self.journal)
        for action in self.core.step(self.now, news):
            if isinstance(action, Record):
                self.journal.append(action)
                succeeded = isinstance(action, records.TaskEnded) and action.state == "DONE"
                if succeeded or (isinstance(action, records.OutputsDue) and action.end.cause is None):
                    self.finished |= {action.uid} - {"service"}
            elif isinstance(action, events.StartTask):
                self.started(action.task, action.layout)
            elif isinstance(action, events.PrefetchTask):
                assert action.task.spec.uid not in (*self.running, *self.prefetched, *self.finished)
                assert action.node in self.nodes, "prefetched to a lost node"
                self.prefetched[action.task.spec.uid] = action.node
            elif isinstance(action, events.StageFiles):
                assert action.task.spec.uid not in (*self.staging, *self.running)
                self.staging.append(action.task.spec.uid)
            else:
                self.stopped.add(action.uid)
        self.check()

    def started(self, task, layout):
        uid = task.spec.uid
        assert uid not in (*self.running, *self.staging, *self.prefetched), "two attempts at once"
        assert uid not in self.finished, "finished work runs again"
        assert task.staged or not task.spec.inputs
        assert {rank.node for rank in layout.ranks()} <= set(self.nodes), "placed on a lost node"
        assert self.now + task.spec.duration <= self.state.deadline or not task.spec.duration
        earlier = task.stage.pipeline.stages[: task.stage.pipeline.stages.index(task.stage)]
        assert all(other.state in FINAL for stage in earlier for other in stage.tasks)
        assert all(stage.called_back or not stage.spec.callback for stage in earlier)
        self.running[uid] = layout

    def check(self):
        state = self.state
        cpus = [
            (rank.node, cpu)
            for layout in self.running.values()
            for rank in layout.ranks()
            for cpu in rank.slot.cpus
        ]
        assert len(cpus) == len(set(cpus)), "a CPU is given twice"
        assert +state.counts == Counter(task.state for task in state.tasks.values())
        for task in state.tasks.values():
            assert (task.cause is not None) == (task.state in ("FAILED", "CANCELED"))
            assert task.state in FINAL or state.ended is None
            assert task.stage.unfinished == sum(other.state not in FINAL for other in task.stage.tasks)
            attempts = task.all_attempts
            assert [each.number for each in attempts] == list(range(1, task.attempts + 1))
            for each in attempts:
                assert (each.ended is None) == (each.state == "RUNNING")
                assert each.ended is not None or (each is attempts[-1] and task.state == "RUNNING")
                assert (each.end.cause is None) == (each.state in ("RUNNING", "DONE"))
                assert state.jobs[each.job - 1].started <= each.started <= (each.ended or self.now)
            kinds = Counter(
                each.end.cause.kind if each.excused else "charged" for each in task.failed_attempts
            )
            assert kinds["charged"] <= task.spec.retries and kinds["node_lost"] <= MOST_FREE_RETRIES

    def resume(self, retry_failed=False):
        state = SessionState(self.journal)
        if state.continues and not retry_failed:
            return
        if state.ended is None:
            self.journal.append(records.SessionEnded(self.now, "CANCELED", CANCEL))
            state.apply(self.journal[-1])
        self.journal.append(records.SessionResumed(self.now, retry_failed))
        if retry_failed:
            self.finished = {
                uid for uid in self.finished if state.tasks[uid].state == "DONE" or state.tasks[uid].cut_off
            }
        if not self.faults:
            self.journal += [records.PipelineSuspended(self.now, uid, False) for uid in state.pipelines]


def simulate(seed):
    world = World(seed)
    for _ in range(world.random.randint(1, 4)):
        world.allocation()
        world.resume(retry_failed=world.chance(0.3))
    # Once the faults stop, resuming brings every task to its end.
    world.faults = 0
    for _ in range(40):
        world.resume(retry_failed=True)
        world.allocation()
        stored = msgspec.json.Decoder(Record).decode_lines(msgspec.json.Encoder().encode_lines(world.journal))
        assert facts(SessionState(stored)) == facts(world.state)
        if world.state.state == "DONE":
            assert world.state.counts["DONE"] == len(world.state.tasks) and not has_work(world.state)
            return
    pytest.fail(f"never done: {world.state.cause}")


@pytest.mark.timeout(0 if SEEDS > 400 else 180)
def test_the_invariants_hold_and_every_task_ends_up_done():
    for seed in range(SEEDS):
        try:
            simulate(seed)
        except BaseException as error:
            raise AssertionError(f"with seed {seed}") from error
    assert SUCCESSORS[0] > SEEDS / 4, "hardly any task was prefetched"
