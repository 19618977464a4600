"""Stages and pipelines by themselves, with their annotations."""

import copy
import json
import pickle
import re
import threading
from pathlib import Path

import pytest

from ensemble import AppManager, Pipeline, Stage, Task, tools
from ensemble.exceptions import EnTKError, EnTKMissingError, EnTKTypeError, EnTKValueError
from ensemble.workflow.objects import compile_objects


def chain(*tasks):
    return Pipeline(stages=[Stage(tasks=task) for task in tasks])


def test_defaults():
    stage, pipeline = Stage(), Pipeline()
    assert re.fullmatch(r"stage\.\d{4,} pipeline\.\d{4,}", f"{stage.uid} {pipeline.uid}")
    assert int(Stage().uid[6:]) == int(stage.uid[6:]) + 1
    common = {"name": None, "state": "DESCRIBED", "state_history": ["DESCRIBED"]}
    assert stage.as_dict() == {"uid": stage.uid, "parent_pipeline": {"uid": None, "name": None}, **common}
    assert pipeline.to_dict() == {"uid": pipeline.uid, "completed": False, **common}
    assert (stage.tasks, stage.post_exec, pipeline.stages, pipeline.current_stage) == (set(), None, [], 0)


def test_parents_have_the_names_of_the_moment():
    pipeline, stage, early, late = Pipeline("p"), Stage(), Task(name="t"), Task()
    stage.add_tasks(early)
    stage.name = "s"
    pipeline.add_stages(stage)
    stage.add_tasks({late})
    assert stage.parent_pipeline == early.parent_pipeline == {"uid": pipeline.uid, "name": "p"}
    assert late.parent_stage == {"uid": stage.uid, "name": "s"}
    assert (pipeline.luid, stage.luid) == ("p", "p.s")
    assert (early.luid, late.luid) == (f"p.{stage.uid}.t", f"p.s.{late.uid}")
    assert pipeline.current_stage == 1


def test_a_parent_may_be_given_in_part():
    task = Task(name="t", parent_pipeline={"name": "p"}, parent_stage={"uid": "s"})
    task.executable = "x"
    assert task.luid == "p.s.t"


def test_assigned_members_get_their_parents_too():
    pipeline, stage, task = Pipeline(), Stage(), Task(executable="x")
    stage.tasks = task
    pipeline.stages = [stage]
    assert (stage.tasks, task.luid) == ({task}, f"{pipeline.uid}.{stage.uid}.{task.uid}")
    stage.tasks.add(direct := Task(executable="x"))
    compile_objects([pipeline])
    assert direct.parent_pipeline["uid"] == pipeline.uid


@pytest.mark.parametrize("given", [[], set(), None, "task", [1], {"executable": "x"}, Pipeline()], ids=repr)
def test_only_tasks_and_stages_are_added(given):
    with pytest.raises(EnTKTypeError, match="expected a Task"):
        Stage().add_tasks(given)
    with pytest.raises(EnTKTypeError, match="expected a Stage"):
        Pipeline().add_stages(given)


@pytest.mark.parametrize("kind", [Stage, Pipeline])
def test_names_states_and_dicts(kind):
    part, other = kind(name="a-b_c d"), kind()
    part.state = "SCHEDULING"
    other.from_dict(part.as_dict())
    assert other.as_dict() == part.as_dict()
    assert other.state_history == ["DESCRIBED", "SCHEDULING"]
    for change, error in (
        (lambda: setattr(part, "name", "a/b"), EnTKValueError),
        (lambda: setattr(part, "name", 1), EnTKTypeError),
        (lambda: setattr(part, "state", "x"), EnTKValueError),
        (lambda: part.from_dict({"state_history": ["x"]}), EnTKValueError),
        (lambda: part.from_dict("text"), EnTKTypeError),
        (lambda: kind(nmae="x"), KeyError),
    ):
        with pytest.raises(error):
            change()
    assert other.as_dict() == part.as_dict()


@pytest.mark.parametrize("name", ["uid", "completed", "lock", "current_stage"])
def test_what_is_read_only(name):
    with pytest.raises(AttributeError):
        setattr(Pipeline(), name, 1)


def test_a_callback_is_a_function_or_the_dict_of_early_releases():
    answers = [False, True]
    stage = Stage(post_exec={"condition": answers.pop, "on_true": lambda: "yes", "on_false": lambda: "no"})
    assert [stage.post_exec(), stage.post_exec()] == ["yes", "no"]
    for wrong in ("echo", {"condition": print}):
        with pytest.raises(EnTKTypeError, match="must be a function"):
            stage.post_exec = wrong


def test_suspend_and_resume_alternate():
    pipeline = Pipeline()
    with pytest.raises(EnTKError, match="not suspended"):
        pipeline.resume()
    pipeline.suspend()
    with pytest.raises(EnTKError, match="already"):
        pipeline.suspend()
    pipeline.resume()
    assert pipeline.state_history == ["DESCRIBED", "SUSPENDED", "DESCRIBED"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda part: pickle.loads(pickle.dumps(part))])
def test_a_pipeline_can_be_copied_whole(duplicate):
    pipeline = chain(Task(executable="a"), Task(executable="b"))
    twin = duplicate(pipeline)
    assert compile_objects([twin]).pipelines == compile_objects([pipeline]).pipelines
    assert twin.lock is not pipeline.lock


def test_a_subclass_has_its_own_uid_lock_and_log():
    class Replica(Pipeline):
        def __init__(self):
            self._lock, self._log, self.cycle = threading.Lock(), "log", 0
            Pipeline.__init__(self)
            self.add_stages(Stage(tasks=Task(executable="x")))
            self._uid = "rep.0007"

    replica = Replica()
    assert (
        compile_objects({replica}).pipelines[0].uid == replica.stages[0].parent_pipeline["uid"] == "rep.0007"
    )
    assert (replica._log, replica.cycle) == ("log", 0) and replica.lock is not replica._lock


def done():
    return chain(Task(executable="x", state="DONE"))


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (Pipeline, EnTKTypeError, "list of Pipelines"),
        (lambda: [Stage()], EnTKTypeError, "list of Pipelines"),
        (list, EnTKMissingError, "no pipelines"),
        (lambda: [Pipeline("p")], EnTKMissingError, "p: this pipeline has no stages"),
        (lambda: [Pipeline("p", Stage("s"))], EnTKMissingError, "p/s: this stage has no tasks"),
        (lambda: [chain(Task(name="t"))], EnTKMissingError, "/t: executable"),
        (lambda: [done()], EnTKValueError, "has been run already"),
        (lambda: [chain(*[Task(executable="x")] * 2)], EnTKError, "the same object, or uid"),
    ],
)
def test_a_workflow_is_checked_when_it_is_assigned(make, kind, words):
    manager = AppManager()
    with pytest.raises(kind, match=words):
        manager.workflow = make()
    assert manager.workflows == []


def test_annotations_add_up_to_a_graph():
    producer, consumer, plain = (Task(executable="x") for _ in range(3))
    producer.annotate(outputs=["a", "b"])
    with pytest.warns(UserWarning, match="'a' is annotated twice"):
        producer.annotate(outputs="a")
    consumer.annotate("given")
    consumer.annotate([{producer: "a"}, {producer: ["b"]}], Path("c"))
    assert consumer.annotations.inputs == ["given", f"{producer.uid}:a", f"{producer.uid}:b"]
    assert consumer.annotations["depends_on"] == [producer.uid]

    AppManager().workflow = [pipeline := chain(producer, [consumer, plain])]
    first, second = (stage.uid for stage in pipeline.stages)
    nothing = {"inputs": [], "outputs": [], "depends_on": []}
    expected = {
        first: {producer.uid: nothing | {"outputs": ["a", "b"]}},
        second: {consumer.uid: consumer.annotations.as_dict(), plain.uid: nothing},
    }
    assert tools.get_provenance_graph(pipeline, "graph") == {pipeline.uid: expected}
    assert json.loads(Path("graph.json").read_text()) == tools.get_provenance_graph([pipeline])


@pytest.mark.parametrize("arrangement", ["undeclared", "later", "beside", "elsewhere"])
def test_an_input_needs_an_earlier_producer_in_its_pipeline(arrangement):
    producer, consumer = Task(executable="x"), Task(executable="x")
    producer.annotate(outputs="other" if arrangement == "undeclared" else "a")
    consumer.annotate({producer: "a"})
    workflow = {
        "undeclared": lambda: [chain(producer, consumer)],
        "later": lambda: [chain(consumer, producer)],
        "beside": lambda: [chain([producer, consumer])],
        "elsewhere": lambda: [chain(producer), chain(consumer)],
    }[arrangement]()
    with pytest.raises(EnTKError, match="no earlier task of its pipeline declares"):
        AppManager().workflow = workflow


def test_the_graph_of_a_radical_pilot_session():
    task = {"name": "t.1,md,s.1,None,p.1,None", "description": {"metadata": {"data": {"outputs": ["a"]}}}}
    Path("old.json").write_text(json.dumps({"task": [task]}))
    annotations = {"inputs": [], "outputs": ["a"], "depends_on": []}
    assert tools.extract_provenance_graph("old.json") == {"p.1": {"s.1": {"t.1": annotations}}}
    Path("old.json").write_text("[]")
    with pytest.raises(EnTKValueError, match="not the JSON file of a session"):
        tools.extract_provenance_graph("old.json")


@pytest.mark.parametrize("name", ["cache_darshan_env", "enable_darshan", "with_darshan"])
def test_darshan_is_refused_with_another_way(name):
    with pytest.raises(EnTKError, match=r"task\.prefix"):
        getattr(tools, name)(Task())
