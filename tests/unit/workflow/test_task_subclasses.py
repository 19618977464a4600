"""Subclasses of Task that have their own use for the name of a field that came after the first release."""

import copy
import pickle

import pytest

from ensemble import Task
from ensemble.exceptions import EnTKTypeError
from ensemble.workflow.description import TaskFields
from ensemble.workflow.objects import Compiler
from ensemble.workflow.task import _LATER, description

OWN = {"of": ["its", "own"]}
COPIES = [copy.copy, copy.deepcopy, lambda task: pickle.loads(pickle.dumps(task))]


def set_before(name):
    def init(self, **fields):
        setattr(self, name, OWN)
        Task.__init__(self, **fields)

    return {"__init__": init}


def set_after(name):
    def init(self, **fields):
        Task.__init__(self, **fields)
        setattr(self, name, OWN)

    return {"__init__": init}


def set_if_absent(name):
    def init(self, **fields):
        Task.__init__(self, **fields)
        if name in fields or not (hasattr(self, name) or name in self):
            self[name] = OWN

    return {"__init__": init}


def property_with_setter(name):
    return set_after(name) | {
        name: property(lambda self: self._own, lambda self, v: setattr(self, "_own", v))
    }


WAYS = [
    set_before,
    set_after,
    set_if_absent,
    property_with_setter,
    lambda name: {name: OWN},
    lambda name: {name: property(lambda self: OWN)},
]


class Own(Task):
    def __init__(self, *given, **fields):
        super().__init__(*given, **fields)
        self.workdir = "own"


class Bare(Task):
    pass


@pytest.mark.parametrize("way", WAYS)
def test_a_subclass_keeps_its_own_value_and_it_is_not_the_field(way):
    assert "workdir" in _LATER
    for name in _LATER:
        task = type("Sub", (Task,), way(name))(executable="true")
        task.from_dict({"executable": "date"})
        assert getattr(task, name) is task[name] is OWN
        assert description(task, "") == TaskFields(executable="date")
        assert name not in task.as_dict() and name not in dict(task)
        assert len(task) == len(list(task))


@pytest.mark.parametrize("way", WAYS)
def test_a_subclass_can_use_the_field_too(way):
    task = type("Sub", (Task,), way("workdir"))(workdir="first")
    assert (task.workdir, description(task, "").workdir) == (OWN, "first")
    task.set_fields(workdir="second")
    assert (task.workdir, Task(task).workdir) == (OWN, "second")


def test_a_method_of_that_name_stays():
    task = type("Sub", (Task,), {"workdir": lambda self: 7})(workdir="w")
    assert (task.workdir(), task.as_dict()["workdir"]) == (7, "w")


def test_without_an_attribute_of_its_own_a_subclass_shows_the_field_that_it_was_given():
    assert Bare(workdir="w").workdir == dict(Bare(workdir="w"))["workdir"] == "w"
    with pytest.raises(AttributeError, match=r"set_fields\(workdir="):
        _ = Bare(Task().as_dict()).workdir


def test_in_a_plain_task_it_is_a_field_like_any_other():
    task = Task()
    assert task.workdir == task.as_dict()["workdir"] == ""
    task.workdir = 7
    assert task["workdir"] == description(task, "").workdir == Task(task.as_dict()).workdir == "7"
    with pytest.raises(EnTKTypeError, match="workdir"):
        task.workdir = ["a"]
    task.from_dict({})
    assert task.workdir == ""


@pytest.mark.parametrize("copied", [*COPIES, lambda task: Own(task.as_dict())])
def test_a_copy_has_both_values_and_goes_its_own_way(copied):
    task = Own(workdir="field")
    other = copied(task)
    assert (other.workdir, description(other, "").workdir) == ("own", "field")
    other.set_fields(workdir="changed")
    assert description(task, "").workdir == "field"


@pytest.mark.parametrize(("kind", "shown"), [(Task, ""), (Own, "own")])
def test_a_task_that_the_first_release_has_pickled_has_the_defaults(kind, shown):
    task = kind(executable="true")
    del vars(task)["_ens_later"]
    loaded = pickle.loads(pickle.dumps(task))
    assert loaded.workdir == shown
    assert description(loaded, "") == TaskFields(executable="true")
    assert Task(loaded).workdir == ""


def test_an_attribute_that_would_fit_the_field_gets_one_warning():
    class Declared(Own):
        workdir = None

    compiler, unfit, added_to = Compiler(), Bare(command="x"), Bare(command="x", depends_on_files=[])
    unfit.workdir, unfit.results, unfit.templates = {"a": 1}, {"energy": object()}, []
    added_to.depends_on_files += ["a"]
    for task in (Declared(command="x"), unfit, added_to, Own(command="x"), Own(command="x")):
        compiler.task(task, "")
    (warning,) = compiler.warnings
    assert warning.startswith("Own is a subclass") and "set_fields(workdir=...)" in warning
    assert description(added_to, "").depends_on_files == ["a"]
