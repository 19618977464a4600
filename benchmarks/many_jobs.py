"""Measures how busy the nodes are while many jobs come and go under one large bag of tasks, on a simulated clock.

python -m benchmarks.many_jobs [with] [without] [--tasks N] [--jobs N] [--nodes N] [--gpus N ...]

`with` and `without` say whether the tasks have a `duration`. The coordinator's core, with its assignment and scaling,
and each pilot's core and scheduler are the real ones. The site, the workers and the messages are played.
"""

import argparse
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ensemble.journal import records
from ensemble.journal.jobs import Job
from ensemble.journal.pools import Pools
from ensemble.model.shape import WHOLE_GPU, RankShape, Shape
from ensemble.model.states import WAITING
from ensemble.model.task import TaskSpec
from ensemble.pilot import garbage_collection
from launch_methods.recipe import Program, Recipe
from tests.support.simulator import specs
from tests.support.simulator.many_jobs import Grant, ManyJobs, pool
from tests.support.simulator.workers import Fate, PlayedAttempt

GPUS = 8
NODE = specs.node(cores=56, gpus=GPUS)
RECIPE = Recipe((Program("./solver"),))
LEAST_MINUTES, MOST_MINUTES = 120, 720
PREEMPTED = 0.2
"""The part of the jobs that the site ends early, at any moment of their walltime."""


@dataclass
class Result:
    """Holds the node hours of a run, and what it took."""

    held: float = 0
    busy: float = 0
    cut_off: float = 0
    """The part of `busy` in attempts that a job's end has stopped."""
    held_in_tail: float = 0
    busy_in_tail: float = 0
    """The parts of `held` and `busy` from the first moment at which no task waits."""
    hours: float = 0
    jobs: int = 0
    most_at_once: int = 0
    recalled: int = 0
    cpu_seconds: float = 0


def measure(
    tasks: int, jobs: int, nodes: int, gpus: Sequence[int], has_duration: bool, longest: float = 3600
) -> Result:
    """Runs tasks of up to `longest` seconds, each with one of these numbers of `gpus`."""
    shapes = [Shape((RankShape(cores=7 * each, gpus=each * WHOLE_GPU),)) for each in gpus]
    work, site, ways = (random.Random(seed) for seed in (1, 2, 3))
    seconds = {f"task.{number:06d}": work.uniform(60, longest) for number in range(tasks)}
    bag = (
        TaskSpec(uid, work.choice(shapes), RECIPE, duration=each * has_duration)
        for uid, each in seconds.items()
    )

    def grant(job: Job) -> Grant:
        """Backfill finds a gap of some size and length, within what the job has asked for."""
        size = job.size
        assert size and size.minutes, "its pool has a walltime"
        width = round(math.exp(site.uniform(0, math.log(nodes))))
        minutes = site.randint(size.min_minutes or size.minutes, size.minutes)
        return Grant(
            wait=site.uniform(60, 1800),
            nodes=min(max(width, size.min_nodes or size.nodes), size.nodes),
            minutes=minutes,
            setup=30,
            life=site.uniform(0, 60 * minutes) if site.random() < PREEMPTED else math.inf,
            clock=site.uniform(-120, 120),
        )

    pools = Pools((pool("gpu", NODE, nodes, MOST_MINUTES, 1, LEAST_MINUTES, max_jobs=jobs),))
    session = ManyJobs(
        specs.bag(*bag),
        pools,
        lambda task: Fate(seconds[task.spec.uid]),
        grant,
        lambda: ways.uniform(0.1, 1),
        step_seconds=1,
    )
    result, timeline, began = Result(), session.timeline, time.process_time()

    tail = math.inf

    def count_attempt(attempt: PlayedAttempt, is_cut_off: bool) -> None:
        nodes = attempt.task.spec.shape.gpus / WHOLE_GPU / GPUS
        node_hours = nodes * (timeline.now - attempt.started) / 3600
        result.busy += node_hours
        result.cut_off += is_cut_off * node_hours
        result.busy_in_tail += nodes * max(0, timeline.now - max(tail, attempt.started)) / 3600

    def count_record(record: records.Record) -> None:
        nonlocal tail
        if isinstance(record, records.TaskStarted) and not session.state.counts[WAITING]:
            tail = min(tail, timeline.now)
        elif isinstance(record, records.TasksRecalled):
            result.recalled += len(record.uids)
        elif isinstance(record, records.PilotStarted):
            result.most_at_once = max(result.most_at_once, sum(job.has_pilot for job in session.state.jobs))

    session.attempt_listeners.append(count_attempt)
    session.listeners.append(count_record)
    start = timeline.now
    state = session.run()
    assert +state.counts == Counter(DONE=tasks), state.cause
    for job in session.jobs.values():
        if job.began is not None:
            result.jobs += 1
            result.held += job.nodes * (job.ended - job.began) / 3600
            result.held_in_tail += job.nodes * max(0, job.ended - max(tail, job.began)) / 3600
    result.hours, result.cpu_seconds = (timeline.now - start) / 3600, time.process_time() - began
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["with", "without"])
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--jobs", type=int, default=50, help="the most at once")
    parser.add_argument("--nodes", type=int, default=512, help="the most of one job")
    parser.add_argument("--gpus", type=int, nargs="+", default=[1], help="what a task may have of a node's 8")
    options = parser.parse_args()
    garbage_collection.collect_rarely()
    for part in options.parts:
        found = measure(options.tasks, options.jobs, options.nodes, options.gpus, part == "with")
        print(f"{options.tasks:,} tasks {part} duration: {found.hours:.1f} h, {found.held:,.0f} node hours")
        print(f"  {found.jobs:,} jobs, up to {found.most_at_once} at once; {found.recalled:,} tasks recalled")
        print(f"  busy: {found.busy / found.held:.1%} of the node hours (target: 95%)")
        before = (found.busy - found.busy_in_tail) / (found.held - found.held_in_tail)
        print(f"  busy until no task waits: {before:.1%}")
        print(f"  cut off: {found.cut_off / found.busy:.1%} of the busy time")
        print(f"  the simulation took {found.cpu_seconds:,.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()
