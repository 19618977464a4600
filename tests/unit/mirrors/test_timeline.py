"""The changes that records cause, where a record does not name the tasks that it moves."""

from ensemble.journal import records
from ensemble.mirrors.timeline import Timeline
from ensemble.model.cause import Cause
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, StageSpec, TaskSpec
from launch_methods.layout import Layout
from launch_methods.recipe import Program, Recipe


def stage(uid, *tasks):
    return StageSpec(
        uid, tuple(TaskSpec(task, Shape((RankShape(),)), Recipe((Program(":"),))) for task in tasks)
    )


def begun():
    timeline = Timeline()
    for record in (
        records.SessionOpened(0, 1),
        records.PipelineAdded(0, PipelineSpec("p", (stage("s1", "a", "b"), stage("s2", "c", "d")))),
        records.PipelineAdded(0, PipelineSpec("q", (stage("s3", "e"),))),
        records.JobRequested(0, 1, ""),
        records.PilotStarted(1, "head"),
        records.StageOpened(1, "p"),
        records.TaskStarted(2, "a", Layout(())),
        records.TaskStarted(2, "b", Layout(())),
        records.TaskEnded(3, "b", "DONE"),
    ):
        timeline.apply(record, 1)
    return timeline


def told(timeline, record):
    return [f"{c.task.spec.uid if c.task else 'session'} {c.what}" for c in timeline.apply(record, 1)]


def test_the_end_of_a_session_and_its_resumption_reach_every_task():
    timeline = begun()
    end = records.SessionEnded(4, "FAILED", Cause("walltime", "over"))
    assert told(timeline, end) == ["a FAILED", "c CANCELED", "d CANCELED", "e CANCELED", "session FAILED"]
    assert told(timeline, records.JobEnded(4)) == []
    assert told(timeline, records.SessionResumed(5)) == [f"{task} PENDING" for task in "acde"]
    assert told(timeline, records.JobRequested(5, 2, "")) == ["session QUEUED"]


def test_the_end_of_a_job_reaches_the_tasks_that_it_has_cut_off():
    timeline = begun()
    assert told(timeline, records.JobEnded(4, Cause("walltime", "over"))) == ["a PENDING", "session FAILED"]
    assert timeline.state.continues and timeline.subject.cause.kind == "walltime"
    assert told(timeline, records.JobRequested(5, 2, "")) == ["session QUEUED"]
    assert told(timeline, records.StageOpened(6, "p")) == ["a WAITING"]


def test_a_revision_removes_replaces_and_adds_tasks():
    timeline = begun()
    assert told(timeline, records.StagesRevised(4, "p", ("s2", stage("s4", "f")))) == ["f PENDING"]
    revision = records.StagesRevised(5, "p", (stage("s2", "c"), "s4"))
    assert told(timeline, revision) == ["d REMOVED", "c PENDING"]


def test_a_task_that_moves_to_another_pipeline_is_not_lost():
    timeline = begun()
    assert told(timeline, records.StagesRevised(4, "q", ("s3", stage("s2", "c")))) == ["c PENDING"]
    assert told(timeline, records.StagesRevised(4, "p", ())) == ["d REMOVED"]
    assert told(timeline, records.Notice(5, "nothing moves")) == []


def test_an_id_depends_on_the_record_and_not_on_the_reader():
    def last_id(time, session="s"):
        return begun().apply(records.TaskEnded(time, "a", "DONE"), 1)[0].id(session)

    assert last_id(4.5) == last_id(4.5)
    assert len({last_id(4.5), last_id(9.5), last_id(4.5, "other")}) == 3
