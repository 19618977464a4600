"""`after` on a script's tasks, up to the first batch of a run."""

import copy
import json
import pickle

import pytest

from ensemble import Executor, Pipeline, Stage, Task
from ensemble.client.manager.script_changes import ScriptChanges
from ensemble.exceptions import InputError
from ensemble.model.graph import members_of


def task(name, **fields):
    return Task(name=name, executable="x", **fields)


def compiled(*pipelines, services=()):
    return ScriptChanges("continue", 0, None).begin(list(pipelines), services)


def graph(workflow):
    specs = {t.uid: t for p in workflow.pipelines for s in p.stages for t in s.tasks}
    return {
        spec.name: {specs[uid].name for each in spec.after for uid in members_of(each.group, workflow.groups)}
        for spec in specs.values()
        if spec.after
    }


def flat(*tasks, name="p"):
    return Pipeline(name, Stage("s", tasks))


def test_it_takes_objects_and_patterns_and_can_be_changed_like_a_list():
    a, b, c, d = map(task, "abcd")
    b.after = a
    c.after.append("a")
    c.after += [b]
    d.after = {a}
    d.after[0] = "p/*/c"
    assert (a.after, b.after, c.after) == ([], [a], ["a", b])
    assert graph(compiled(flat(a, b, c), flat(d, name="q"))) == {"b": {"a"}, "c": {"a", "b"}, "d": {"c"}}


@pytest.mark.parametrize("kind", [list, tuple, set])
def test_a_long_collection_is_held_and_stored_once(kind):
    producers = kind(task(f"md-{n}") for n in range(30))
    consumers = [task(f"fit-{n}", after=producers, after_at_least="90%") for n in range(20)]
    assert len({id(each.after.entries) for each in consumers}) == 1
    assert len({id(each.after.entries) for each in pickle.loads(pickle.dumps(consumers))}) == 1
    workflow = compiled(flat(*producers), flat(*consumers, name="q"))
    assert list(map(len, workflow.groups.values())) == [30]
    assert {(len(t.after), t.at_least) for t in workflow.pipelines[1].stages[0].tasks} == {(1, 27)}
    assert workflow.entry_graph == [("q/s/fit-*", 20, [("p/s/md-*", 30, False)])]


def test_a_task_keeps_what_the_list_had_when_it_was_given():
    producers = [task(f"md-{n}") for n in range(12)]
    first, second = task("first", after=producers), task("second", after=producers)
    replaced, producers[5] = producers[5], task("new")
    third = task("third", after=producers)
    second.after.remove(replaced)
    found = graph(compiled(flat(*producers, replaced, first, second, third)))
    assert [found[name] & {"md-5", "new"} for name in ("first", "second", "third")] == [
        {"md-5"},
        set(),
        {"new"},
    ]


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        Task,
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: Task(json.loads(json.dumps(t.as_dict()))),
    ],
)
def test_a_copy_does_not_follow_the_chain_and_means_the_same(duplicate):
    chain = [task("t0")]
    for number in range(1, 400):
        chain.append(task(f"t{number}", after=chain[-1]))
    assert graph(compiled(flat(*chain[:-1]), flat(duplicate(chain[-1]), name="q")))["t399"] == {"t398"}


def test_a_subclass_s_own_attribute_is_no_dependency():
    class Step(Task):
        def __init__(self, name, **fields):
            super().__init__(name=name, executable="x", **fields)
            self.after = lambda: None

    assert graph(compiled(flat(Step("a"), Step("b", after="a")))) == {"b": {"a"}}


def test_nothing_waits_for_a_service():
    service = task("db")
    reference = f"$Pipeline_services_Stage_all_Task_{service.uid}/socket"
    tasks = task("a", link_input_data=reference), task("b", after="*/*/*")
    assert graph(compiled(flat(*tasks), services=[service])) == {"b": {"a"}}
    with pytest.raises(InputError, match="is a service"):
        compiled(flat(task("a", after=service)), services=[service])
    with pytest.raises(InputError, match="a service starts with the job"):
        compiled(flat(task("a")), services=[task("db", after="p/s/a")])


def test_only_a_stage_behind_a_callback_may_name_a_task_that_is_not_there_yet():
    def pipeline(callback):
        return Pipeline("p", [Stage("one", task("a"), callback), Stage("two", task("b", after="later"))])

    assert graph(compiled(pipeline(print))) == {}
    with pytest.raises(InputError, match="p/two/b: after: there is no task 'later'"):
        compiled(pipeline(None), Pipeline("q", Stage("s", task("c"), print)))


def test_mistakes():
    with pytest.raises(InputError, match="is not in the workflow"):
        compiled(flat(task("a", after=task("stray"))))
    with pytest.raises(TypeError, match="give its `tasks`"):
        task("a", after=Stage())
    with pytest.raises(TypeError, match="expected a task's name"):
        task("a", after=[1])
    with Executor() as pool, pytest.raises(InputError, match="neither a future of this Executor"):
        pool.options(after="a")
