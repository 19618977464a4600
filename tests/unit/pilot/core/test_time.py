"""How the core counts time when the pilot stands still, a task begins late, or the deadline moves."""

from ensemble.coordinator.core.policy import Policy
from ensemble.journal.records import JobRequested, PilotStarted, PipelineAdded
from ensemble.journal.state import SessionState
from ensemble.model.attempt import AttemptEnd
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from ensemble.pilot.core import events
from ensemble.pilot.core.decisions import PilotCore
from ensemble.scheduler.rules import Rules
from launch_methods.recipe import Program, Recipe
from resource_configs.topology import Topology, regular_cores

NODES = events.NodesJoined({"n": Topology(regular_cores(1, 2, 1))}, Rules())
STOP = [events.StopTask("t")]


def core_with_a_task(idle_seconds=0, **fields):
    """Returns a core whose job has started at 0, with its deadline at 100."""
    task = TaskSpec("t", Shape((RankShape(1),)), Recipe((Program("x"),)), **fields)
    journal = [
        PipelineAdded(0, PipelineSpec("p", (StageSpec("s", (task,)),))),
        JobRequested(0, 1, "jobs/1"),
        PilotStarted(0, "head", 100),
    ]
    return PilotCore(SessionState(journal), Policy(idle_seconds=idle_seconds, deadline_can_move=True))


def test_a_standstill_counts_against_neither_timeout():
    for field in ("timeout", "stall_timeout"):
        core = core_with_a_task(**{field: 10})
        core.step(0, [NODES])
        assert core.step(74, [events.StoodStill(70)]) == core.step(79, []) == []
        assert core.step(80, []) == STOP


def test_a_timeout_counts_from_a_late_beginning():
    core = core_with_a_task(timeout=10)
    core.step(0, [NODES])
    assert core.step(8, [events.TaskBegan("t")]) == core.step(17, []) == []
    assert core.step(18, []) == STOP


def test_a_standstill_is_no_idle_time():
    core = core_with_a_task(idle_seconds=10)
    core.step(0, [NODES])
    core.step(1, [events.TaskExited("t", AttemptEnd(0))])
    core.step(75, [events.StoodStill(70)])
    core.step(80, [])
    assert not core.has_ended
    core.step(81, [])
    assert core.has_ended


def test_a_task_that_is_too_long_starts_if_the_deadline_has_moved():
    core = core_with_a_task(duration=200)
    assert events.ReadDeadline in map(type, core.step(0, [NODES]))
    actions = core.step(1, [events.DeadlineMoved(600), events.DeadlineRead()])
    assert core.state.deadline == 600 and events.StartTask in map(type, actions)


def test_a_task_that_is_too_long_ends_the_job_once_the_deadline_is_confirmed():
    core = core_with_a_task(duration=200)
    core.step(0, [NODES])
    assert core.step(1, []) == []
    core.step(2, [events.DeadlineRead()])
    assert core.state.cause.kind == "walltime"
