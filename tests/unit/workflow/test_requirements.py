"""`cpu_reqs` and `gpu_reqs` in both spellings, beside our keywords."""

import copy

import pytest

from ensemble import Task
from ensemble.exceptions import EnTKTypeError, EnTKValueError
from ensemble.workflow.objects import Compiler

OLD = {"processes": 6, "threads_per_process": 4, "process_type": "MPI", "thread_type": "OpenMP"}
NEW = {"cpu_processes": 6, "cpu_threads": 4, "cpu_process_type": "MPI", "cpu_thread_type": "OpenMP"}
CPU_DEFAULTS = {"cpu_processes": 1, "cpu_threads": 1, "cpu_process_type": None, "cpu_thread_type": None}


def compiled(**fields):
    return Compiler().task(Task(executable="x", **fields), "p/s/t")


def test_defaults():
    assert Task().cpu_reqs == CPU_DEFAULTS
    assert Task().gpu_reqs == {
        "gpu_processes": 0,
        "gpu_threads": 1,
        "gpu_process_type": None,
        "gpu_thread_type": None,
    }


def test_all_spellings_ask_for_the_same():
    ours = compiled(ranks=6, threads_per_rank=4, gpus_per_rank=1, mpi=True, openmp=True)
    for theirs in (
        compiled(cpu_reqs=OLD, gpu_reqs={"processes": 1, "threads_per_process": 0, "thread_type": "CUDA"}),
        compiled(cpu_reqs=NEW, gpu_reqs={"gpu_processes": "1", "gpu_process_type": "CUDA"}),
    ):
        assert (theirs.shape, theirs.recipe.openmp) == (ours.shape, True)


@pytest.mark.parametrize("given", [OLD, NEW])
def test_assigned_requirements_read_back_in_every_way(given):
    task = Task()
    task.cpu_reqs = given
    assert task.cpu_reqs == task.cpu_reqs.as_dict() == NEW
    assert task.cpu_reqs.cpu_threads == task.cpu_reqs["threads_per_process"] == task.threads_per_rank == 4
    assert (task.ranks, task.mpi, task.openmp) == (6, True, True)


@pytest.mark.parametrize(
    ("given", "changed"), [({"threads_per_process": "2"}, {"cpu_threads": 2}), ({}, {}), (None, {})]
)
def test_an_assignment_replaces_the_whole(given, changed):
    task = Task(cpu_reqs=NEW, gpus_per_rank=1)
    task.cpu_reqs = given
    assert task.cpu_reqs == CPU_DEFAULTS | changed
    assert task.gpus_per_rank == 1


def test_single_keys_change_the_task_and_copies_do_not():
    task, other = Task(cpu_reqs=NEW), Task()
    task.cpu_reqs["processes"] = 2
    task.cpu_reqs.cpu_thread_type = ""
    task.gpu_reqs.update(gpu_processes=0.25)
    assert (task.ranks, task.threads_per_rank, task.openmp, task.gpus_per_rank) == (2, 4, False, 0.25)
    other.cpu_reqs = task.cpu_reqs
    task.cpu_reqs = task.cpu_reqs
    for apart in (
        other.cpu_reqs,
        task.cpu_reqs.copy(),
        copy.copy(task.cpu_reqs),
        copy.deepcopy(task.cpu_reqs),
    ):
        assert apart == task.cpu_reqs
        apart["cpu_processes"] = 9
    assert task.ranks == 2


@pytest.mark.parametrize("word", ["None", "POSIX", "", None])
def test_other_type_strings_are_kept_and_mean_nothing(word):
    task = Task(cpu_reqs={"cpu_process_type": word, "cpu_thread_type": word})
    assert (task.cpu_reqs.cpu_process_type, task.mpi, task.openmp) == (word, False, False)


def test_no_threads_count_as_one():
    assert compiled(cpu_reqs={"threads_per_process": 0}).shape == compiled().shape


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"cpu_reqs": {"cpu_thread": 2}}, KeyError, "Did you mean 'cpu_threads'"),
        ({"gpu_reqs": {"cpu_processes": 2}}, KeyError, "gpu_processes"),
        ({"cpu_reqs": []}, EnTKTypeError, "expected a dict"),
        ({"cpu_reqs": {"processes": "a"}}, EnTKTypeError, r"cpu_reqs\.processes: expected a whole number"),
        ({"cpu_reqs": {"cpu_processes": 0}}, EnTKValueError, r"cpu_reqs\.cpu_processes"),
        ({"gpu_reqs": {"gpu_processes": 1.5}}, EnTKValueError, r"gpu_reqs\.gpu_processes: 1.5 is neither"),
        ({"cpu_reqs": {"processes": 2, "cpu_processes": 3}}, EnTKValueError, "contradicts"),
    ],
)
def test_refusals_name_the_key_as_it_was_written(fields, kind, words):
    task = Task(cpu_reqs=NEW)
    with pytest.raises(kind, match=words):
        Task(**fields)
    with pytest.raises(kind, match=words):
        task.update(fields)
    assert task.cpu_reqs == NEW


def test_a_keyword_and_a_requirement_must_agree():
    assert Task(ranks=6, cpu_reqs=NEW).ranks == 6
    with pytest.raises(EnTKValueError, match="contradicts 'ranks'"):
        Task(ranks=2, cpu_reqs=NEW)


@pytest.mark.parametrize(
    ("fields", "scope"),
    [
        ({"cpu_reqs": OLD, "pre_exec": "module load x"}, "task"),
        ({"cpu_reqs": OLD, "pre_exec": "echo $RP_RANK"}, "rank"),
        ({"cpu_reqs": OLD, "pre_exec": [{"0": "a"}]}, "rank"),
        ({"cpu_reqs": OLD, "pre_exec": "a", "exec_scope": "rank"}, "rank"),
        ({"cpu_reqs": NEW, "pre_exec": "module load x"}, "rank"),
    ],
)
def test_old_keys_run_pre_exec_once(fields, scope):
    assert compiled(**fields).recipe.exec_scope == scope


def test_the_last_assignment_decides_the_style():
    task = Task(executable="x", pre_exec="a", cpu_reqs=OLD)
    task.gpu_reqs = {"gpu_processes": 1}
    assert Compiler().task(task, "t").recipe.exec_scope == "task"
    task.cpu_reqs = NEW
    assert Compiler().task(task, "t").recipe.exec_scope == "rank"
