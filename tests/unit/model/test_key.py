"""The keys by which tasks are known again after an edit."""

import shutil
from itertools import count
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ensemble.model import key
from ensemble.model.shape import RankShape, Shape
from ensemble.model.task import PipelineSpec, PythonCall, StageSpec, TaskSpec
from ensemble.session.directory import Session
from ensemble.views.observer import Observer
from launch_methods.recipe import Program, Recipe
from tests.support import product

UIDS = map(str, count())
NAMES = st.sampled_from(["", "a", "b", "a/b", "0"])
TASKS = st.lists(st.tuples(NAMES, st.sampled_from(["x", "y"])), max_size=4)
WORKFLOWS = st.lists(st.tuples(NAMES, st.lists(st.tuples(NAMES, TASKS), max_size=3)), max_size=3)


def task(name, command):
    return TaskSpec(next(UIDS), Shape((RankShape(),)), Recipe((Program(command),)), name)


def workflow(pipelines):
    def stage(name, tasks):
        return StageSpec(next(UIDS), tuple(task(*each) for each in tasks), name)

    return [
        PipelineSpec(next(UIDS), tuple(stage(*each) for each in stages), name) for name, stages in pipelines
    ]


def task_keys(pipelines):
    return {
        each.uid: (first, second)
        for _, stage, first in key.stage_keys(pipelines)
        for each, second in zip(stage.tasks, key.task_keys(stage), strict=True)
    }


def keys(*tasks):
    return list(task_keys([PipelineSpec("p", (StageSpec("s", tasks),))]).values())


@given(WORKFLOWS)
def test_keys_are_distinct_and_do_not_depend_on_uids(pipelines):
    found = list(task_keys(workflow(pipelines)).values())
    assert len(set(found)) == sum(len(tasks) for _, stages in pipelines for _, tasks in stages)
    assert found == list(task_keys(workflow(pipelines)).values())


@given(WORKFLOWS)
def test_new_names_in_front_change_no_key(pipelines):
    def extended(stages):
        return [
            ("new", [("", "x")]),
            *((name, [("new", "x"), ("", "new"), *tasks]) for name, tasks in stages),
        ]

    edited = workflow([("new", extended([])), *((name, extended(stages)) for name, stages in pipelines)])
    before = task_keys(old := workflow(pipelines))
    after = {each: uid for uid, each in task_keys(edited).items()}
    specs = {t.uid: t for p in (*old, *edited) for s in p.stages for t in s.tasks}
    for uid, each in before.items():
        assert replace(specs[after[each]], uid=uid) == specs[uid]


def test_a_name_outlasts_a_change_of_command_and_a_command_one_of_order_and_resources():
    assert keys(task("a", "x")) == keys(task("a", "y"))
    assert keys(task("", "x")) != keys(task("", "y"))
    for name in ("", "same"):
        larger = replace(task(name, "x"), shape=Shape((RankShape(8),)), retries=3)
        assert keys(task(name, "x"), task(name, "y")) == keys(task(name, "y"), larger)[::-1]


def test_an_unnamed_call_is_known_by_its_arguments():
    def call(pickled, arguments):
        return replace(task("", "python"), call=PythonCall("", pickled, arguments))

    assert keys(call("f", "1"), call("f", "2")) == keys(call("g", "2"), call("g", "1"))[::-1]


def test_services_do_not_count_among_the_unnamed_pipelines():
    own = workflow([("", [("", [("a", "x")])])])
    services = PipelineSpec("services", (StageSpec("all", (task("a", "x"),)),), services=True)
    assert task_keys(own).items() < task_keys([services, *own]).items()


def test_a_format_1_session_has_keys():
    directory = shutil.copytree(product.ROOT / "tests/stored/format-1/session", Path("session").absolute())
    state = Observer(Session(directory)).state
    found = task_keys(state.pipeline_specs())
    assert len(set(found.values())) == len(state.tasks) == 9
    repaired = state.tasks["task.000006"]
    place = (repaired.stage.pipeline.spec.name, 0), (repaired.stage.spec.name, 0)
    assert found["task.000006"] == (place, "repaired")
