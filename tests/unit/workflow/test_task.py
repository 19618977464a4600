"""A Task by itself: defaults, conversions, identity, dicts and copies."""

import copy
import json
import pickle
import re
import threading
from pathlib import Path

import pytest

from ensemble import Pipeline, Stage, Task, Verbatim, states
from ensemble.exceptions import EnTKError, EnTKMissingError, EnTKTypeError, EnTKValueError
from ensemble.workflow.objects import Compiler

STAGING = [
    *(f"{verb}_input_data" for verb in ("upload", "copy", "link", "move")),
    *(f"{verb}_output_data" for verb in ("download", "copy", "link", "move")),
]
LISTS = ["arguments", "pre_exec", "post_exec", "pre_launch", "post_launch", *STAGING]


def compiled(task):
    return Compiler().task(task, "p/s/t")


def elaborate():
    task = Task(
        name="md-1_a",
        executable="./md",
        arguments=["-n", Verbatim("$5")],
        environment={"A": "b"},
        pre_exec=["true", {"1": "false"}],
        cpu_reqs={
            "cpu_processes": 2,
            "cpu_threads": 4,
            "cpu_process_type": "MPI",
            "cpu_thread_type": "OpenMP",
        },
        gpu_reqs={"gpu_processes": 0.5, "gpu_process_type": "CUDA"},
        copy_input_data=["$SHARED/a > b"],
        tags={"colocate": "x"},
        metadata={"k": [1]},
        retries=0,
    )
    task.annotate("in", "out")
    return task


def test_defaults():
    task = Task()
    expected = {
        **{key: [] for key in LISTS},
        **dict.fromkeys(("name", "executable", "sandbox", "stdout", "stderr", "path"), ""),
        **dict.fromkeys(
            ("tags", "tag", "annotations", "rts_uid", "exit_code", "exception", "exception_detail")
        ),
        **dict.fromkeys(("lfs_per_process", "mem_per_process"), 0),
        **dict.fromkeys(("stage_on_error", "error_is_fatal"), False),
        **{key: {"uid": None, "name": None} for key in ("parent_stage", "parent_pipeline")},
        "environment": {},
        "metadata": {},
        "state": "DESCRIBED",
        "state_history": ["DESCRIBED"],
    }
    assert {key: getattr(task, key) for key in expected} == expected
    assert expected.items() <= task.as_dict().items()
    assert task.arguments is not Task().arguments


@pytest.mark.parametrize(
    ("key", "given", "stored"),
    [
        *((key, "one", ["one"]) for key in LISTS),
        *((key, None, []) for key in LISTS),
        ("arguments", (1, 2.5, Path("/a b"), True, ""), ["1", "2.5", "/a b", "True", ""]),
        ("arguments", [None, [1, 2]], ["None", "[1, 2]"]),
        ("pre_exec", ["a", None], ["a"]),
        ("upload_input_data", [Path("a/b")], ["a/b"]),
        ("executable", ["sleep", "ignored"], "sleep"),
        ("executable", Path("/bin/x"), "/bin/x"),
        ("executable", None, ""),
        ("name", 7, "7"),
        ("name", "a-b_c, d.e", "a-b_c, d.e"),
        ("sandbox", Path("box"), "box"),
        ("environment", {"N": 1, "P": Path("/p")}, {"N": "1", "P": "/p"}),
        ("lfs_per_process", "4", 4),
        ("mem_per_process", 4.0, 4),
        *(("stage_on_error", word, True) for word in ("true", "yes", 1, "True")),
        *(("error_is_fatal", word, False) for word in ("false", "no", 0)),
        ("tags", {"colocate": 3, "exclusive": True}, {"colocate": "3", "exclusive": True}),
        ("tag", "earlier", "earlier"),
    ],
)  # fmt: skip
def test_conversions(key, given, stored):
    task = Task()
    setattr(task, key, given)
    assert task[key] == Task({key: given})[key] == Task(**{key: given})[key] == stored


@pytest.mark.parametrize(
    ("key", "value", "kind", "words"),
    [
        ("exectuable", "x", KeyError, "Did you mean 'executable'?"),
        ("cores", 4, KeyError, "cores_per_rank"),
        ("name", "a/b", EnTKValueError, "'/'"),
        ("uid", "mine", EnTKError, "cannot be changed"),
        ("state", "RUNING", EnTKValueError, "no state"),
        ("state_history", ["x"], EnTKValueError, "no state"),
        ("tags", {"collocate": "a"}, EnTKError, "Did you mean 'colocate'?"),
        ("tags", "a", EnTKTypeError, "tags"),
        ("lfs_per_process", "much", EnTKTypeError, "such as 4G"),
        ("stage_on_error", "perhaps", EnTKTypeError, "true or false"),
        ("arguments", [print], EnTKTypeError, "arguments[0]"),
        ("environment", ["A=1"], EnTKTypeError, "environment"),
        ("annotations", "a", EnTKTypeError, "annotate()"),
    ],
)
def test_a_refused_assignment_changes_nothing(key, value, kind, words):
    task = elaborate()
    before = task.as_dict()
    with pytest.raises(kind, match=re.escape(words)):
        setattr(task, key, value)
    assert task.as_dict() == before


@pytest.mark.parametrize("given", ["text", ["a"], 3])
def test_only_a_dict_describes_a_task(given):
    with pytest.raises(EnTKTypeError):
        Task(given)
    with pytest.raises(EnTKTypeError):
        Task().from_dict(given)


def test_an_unknown_field_cannot_be_read():
    task = Task()
    for read in (
        lambda: task.nothing,
        lambda: task["nothing"],
        lambda: task["keys"],
        lambda: Task(nothing=1),
    ):
        with pytest.raises(KeyError):
            read()
    assert not hasattr(task, "nothing")


def test_uids_count_up_or_are_chosen():
    first, chosen, second = Task(), Task({"uid": "rep.0001.ex"}), Task(uid="")
    first.name = "an assignment takes no number"
    assert re.fullmatch(r"task\.\d{6}", first.uid)
    assert [int(task.uid[5:]) - int(first.uid[5:]) for task in (second, Task())] == [1, 2]
    assert chosen.uid == "rep.0001.ex"
    with pytest.raises(EnTKValueError, match="cannot be a uid"):
        Task(uid="../x")


def test_states_are_kept_in_the_history():
    task = Task()
    task.state = states.SCHEDULED
    task["state"] = states.DONE
    assert task.state_history == ["DESCRIBED", "SCHEDULED", "DONE"]
    assert Task(state="DONE").state_history == ["DONE"]


def test_lists_are_copied_on_assignment_and_read_when_they_are_used():
    mine = ["a"]
    task = Task(executable="x")
    task.arguments = mine
    mine.append("not seen")
    task.arguments.append(1)
    task.arguments.extend([Path("p")])
    task.arguments += [None]
    task.environment["N"] = 2
    recipe = compiled(task).recipe
    assert recipe.programs[0].arguments == ("a", "1", "p", "None")
    assert recipe.environment == (("N", "2"),)
    task.pre_exec.append(print)
    with pytest.raises(EnTKTypeError, match=r"p/s/t: pre_exec\[0\]"):
        compiled(task)


def test_a_task_needs_an_executable():
    with pytest.raises(EnTKMissingError, match="executable"):
        compiled(Task())


def test_a_tag_that_is_a_dict_means_tags():
    task = Task(executable="x")
    task.tag = {"colocate": "first"}
    assert (task.tags, compiled(task).colocate) == ({"colocate": "first"}, "first")


def test_a_task_is_a_mapping():
    task = Task(command="a")
    task["name"] = "n"
    task.update({"stdout": "o"}, stderr="e")
    assert (task["executable"], task.get("name"), task.get("nothing", 5)) == ("a", "n", 5)
    assert "stdout" in task and "nothing" not in task
    assert dict(task.items()) == dict(zip(task.keys(), task.values(), strict=True)) == {**task}
    assert (len(task), dict(task)["stderr"]) == (len(list(task)), "e")


@pytest.mark.parametrize(
    "make",
    [
        elaborate,
        lambda: Task(executable="x"),
        lambda: Task(executable="x", ranks=6, cores_per_rank=7, gpus_per_rank=1, mpi=True),
        lambda: Task(executable="x", cores_per_rank=2, threads_per_rank=2),
        lambda: Task(executable="x", cores_per_rank=2, threads_per_rank=8, openmp=True),
        lambda: Task(executable="x", rank_groups=[{"ranks": 2}, {"gpus_per_rank": 1, "command": "y"}]),
        lambda: Task(executable="x", pre_exec="y", cpu_reqs={"processes": 2, "process_type": "MPI"}),
    ],
)
def test_copies_describe_the_same_task(make):
    task, blank = make(), Task()
    blank.from_dict(task.to_dict())
    assert Task(json.loads(json.dumps(task.as_dict()))).as_dict() == task.as_dict()
    copies = (copy.copy(task), copy.deepcopy(task), pickle.loads(pickle.dumps(task)))
    for other in (blank, Task(task.as_dict()), Task(task), *copies):
        assert other == task and hash(other) == hash(task) and other is not task
        assert other.as_dict() == task.as_dict()
        assert compiled(other) == compiled(task)
    assert compiled(Task(dict(task))).shape == compiled(task).shape
    assert task != Task() and task != task.uid


def test_a_dict_or_a_deep_copy_is_apart_from_its_task():
    task = elaborate()
    before, data, twin = copy.deepcopy(task.as_dict()), task.as_dict(), copy.deepcopy(task)
    data["arguments"].append("x")
    data["annotations"]["inputs"].append("x")
    data["cpu_reqs"]["cpu_processes"] = 8
    twin.cpu_reqs.cpu_threads = 1
    twin.metadata["k"].append(2)
    assert task.as_dict() == before
    assert Task(data).ranks == 8


def test_from_dict_starts_afresh():
    task = elaborate()
    uid = task.uid
    task.from_dict({"executable": "y"})
    assert (task.executable, task.name, task.ranks, task.annotations) == ("y", "", 1, None)
    assert task.uid != uid


def test_a_subclass_keeps_what_is_its_own():
    class Labelled:
        label = "mixed in"

    class Simulation(Task, Labelled):
        engine = "amber"
        _made = 0

        def __init__(self, steps):
            self._lock, self._log, self.early = threading.Lock(), "log", True
            super().__init__(executable=self.engine)
            self._uid = "not the uid"
            self.steps = steps

        @property
        def steps(self):
            return int(self.arguments[0])

        @steps.setter
        def steps(self, number):
            self.arguments = [number]

    task = Simulation(5)
    task.description = "a name that the product might have wanted"
    assert (task._log, task.early, task.label, task._made, task.steps) == ("log", True, "mixed in", 0, 5)
    Pipeline(stages=Stage(tasks=task))
    spec = compiled(task)
    assert spec.uid.startswith("task.")
    assert (spec.recipe.programs[0].executable, spec.recipe.programs[0].arguments) == ("amber", ("5",))
