"""Runs graphs of tasks through the pilot's own core, with simulated nodes and a simulated clock.

python -m benchmarks.dependencies [order] [cost]

`order` compares the makespan when the longest way goes first with that when tasks start as they become ready.
`cost` compares the core's CPU time for tasks with `after` with that for as many tasks without.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence

from ensemble.coordinator.core.policy import Policy
from ensemble.journal import records
from ensemble.journal.state import SessionState
from ensemble.model.graph import group_name
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import Dependency, PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot import garbage_collection
from ensemble.pilot.core import events
from ensemble.scheduler.rules import Rules
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores
from tests.support.simulator.driver import CoreDriver
from tests.support.simulator.timeline import Timeline
from tests.support.simulator.workers import Fate, Workers

CORES, SEEDS = 64, 10
_SHAPE, _RECIPE = Shape((RankShape(),)), Recipe((Program("./solver"),))


class Study:
    """Collects the tasks of one stage, and how long each really takes."""

    def __init__(self, declares_durations: bool = False) -> None:
        self.tasks: list[TaskSpec] = []
        self.seconds: dict[str, float] = {}
        self.groups: dict[str, tuple[str, ...]] = {}
        self._declares_durations = declares_durations

    def group(self, members: Sequence[str]) -> tuple[Dependency, ...]:
        if len(members) > 1:
            self.groups[group_name(members)] = tuple(members)
        return (Dependency(group_name(members), "*"),) if members else ()

    def add(self, seconds: float, after: tuple[Dependency, ...] = ()) -> str:
        uid = f"task.{len(self.tasks):06}"
        self.tasks.append(
            TaskSpec(uid, _SHAPE, _RECIPE, duration=seconds * self._declares_durations, after=after)
        )
        self.seconds[uid] = seconds
        return uid

    def makespan(self, longest_first: bool = True) -> float:
        pipeline = PipelineSpec("p", (StageSpec("s", tuple(self.tasks)),))
        first = records.GroupsDefined(0, self.groups), records.PipelineAdded(0, pipeline)
        state = SessionState([*first, records.JobRequested(0, 1, ""), records.PilotStarted(0, "")])
        timeline = Timeline()
        workers = Workers(timeline, lambda task: Fate(self.seconds[task.spec.uid]))
        driver = CoreDriver(state, Policy(), lambda written: None, workers.perform)
        if not longest_first:
            driver.core._flow.ways.seconds.clear()
        driver.step(0, [events.NodesJoined({"node": Topology(regular_cores(1, CORES, 1))}, Rules())])
        while state.ended is None:
            timeline.run_until(timeline.next_time)
            driver.step(timeline.now, workers.take_news())
        assert state.state == "DONE", state.cause
        return state.ended


def sweep_and_chains(study: Study, dice: random.Random) -> None:
    """Adds 1,000 single tasks, and after them in the file 8 chains of 20."""
    for _ in range(1000):
        study.add(dice.uniform(30, 90))
    for _ in range(8):
        last: list[str] = []
        for _ in range(20):
            last = [study.add(dice.uniform(30, 90), study.group(last))]


def random_graph(study: Study, dice: random.Random) -> None:
    """Adds 2,000 tasks of 10 to 1,000 s, each after up to two of the 500 before it."""
    uids: list[str] = []
    for _ in range(2000):
        after = dice.sample(uids[-500:], min(len(uids), dice.randint(0, 2)))
        uids.append(study.add(10 ** dice.uniform(1, 3), study.group(after)))


def compare_orders() -> None:
    for fill in (sweep_and_chains, random_graph):
        for declares_durations in (False, True):
            ratios = []
            for seed in range(SEEDS):
                fill(study := Study(declares_durations), random.Random(seed))
                ratios.append(study.makespan() / study.makespan(longest_first=False))
            print(
                f"{fill.__name__}, {'with' if declares_durations else 'without'} `duration`: "
                f"{statistics.median(ratios):.2f} of the makespan ({min(ratios):.2f}-{max(ratios):.2f})"
            )


def _plain(study: Study, tasks: int) -> None:
    for _ in range(tasks):
        study.add(10)


def _gather(study: Study, tasks: int) -> None:
    producers = study.group([study.add(10) for _ in range(tasks // 2)])
    for _ in range(tasks // 2):
        study.add(10, producers)


def _chains(study: Study, tasks: int) -> None:
    uids: list[str] = []
    for number in range(tasks):
        uids.append(study.add(10, study.group([uids[-CORES]] if number >= CORES else [])))


def _cpu_seconds(fill: Callable[[Study, int], None], tasks: int) -> float:
    fill(study := Study(), tasks)
    began = time.process_time()
    study.makespan()
    return time.process_time() - began


def compare_costs(tasks: int) -> None:
    plain = _cpu_seconds(_plain, tasks)
    print(f"{tasks:,} tasks without `after`: {plain:.1f} s")
    for title, fill in (("half of them after all the others", _gather), (f"in {CORES} chains", _chains)):
        whole, tenth = _cpu_seconds(fill, tasks), _cpu_seconds(fill, tasks // 10)
        print(f"  {title}: {whole / plain:.1f} times that, and {whole / tenth:.1f} times a tenth of them")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["order", "cost"])
    parser.add_argument("--tasks", type=int, default=100_000)
    options = parser.parse_args()
    garbage_collection.collect_rarely()
    if "order" in options.parts:
        compare_orders()
    if "cost" in options.parts:
        compare_costs(options.tasks)


if __name__ == "__main__":
    main()
