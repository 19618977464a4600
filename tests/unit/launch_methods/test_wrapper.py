"""What a rank sees. These run under `fork`; the wrapper is the same under every launcher."""

import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from launch_methods.layout import Slot
from launch_methods.recipe import Part, Program, Recipe
from launch_methods.registry import FORK
from resource_configs.topology import Gpu
from tests.support.launch_harness import (
    HERE,
    REAL_CPUS,
    Task,
    layout,
    node,
    on,
    real_node,
    recipe,
    run_here,
    site,
)
from tests.support.needs import unavailable

SCOPES = pytest.mark.parametrize("scope", ["rank", "task"])
AFFINITY = (
    f"{sys.executable} -ISc 'import os; print(os.environ[\"RP_RANK\"], *sorted(os.sched_getaffinity(0)))'"
)
HOSTILE = [
    "", " ", "a  b", "it's", '"', "\\", "*", "~", "#x", "a;touch hit", "$(touch hit)", "`touch hit`", "a\nb",
    "${X:-$(touch hit)}", "$((1+1))", "{a,b}", "!!", "A=1", "&", "<<", "é\t☃", "$_", "$1", "$", "'$NOT_SET'",
]  # fmt: skip


@pytest.fixture
def run(tmp_path):
    def run(what, where=1, topology=None, env=None, uid="task.0", **settings):
        where = layout(**{HERE: where}) if isinstance(where, int) else where
        task = Task(FORK, site(tmp_path, {HERE: topology or node()}, **settings), what, where, uid)
        run_here(task.line, **(env or {}))
        return task.outcome()

    return run


@pytest.fixture
def pinned(run):
    if len(REAL_CPUS) < 2:
        unavailable("needs two CPUs")
    backwards = on(HERE, Slot((REAL_CPUS[1],)), Slot((REAL_CPUS[0],)))
    return lambda what: run(what, backwards, real_node(), pin=True)


def program(path, text='echo ran "$@"'):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_rank_learns_its_place(run, tmp_path):
    names = "RANK RANKS LOCAL_RANK NODE CPUS GPUS TASK SANDBOX SHARED".split()  # noqa: SIM905
    outcome = run(recipe("echo " + " ".join(f"$ENSEMBLE_{name}" for name in names) + " $RP_RANK $PWD"), 2)
    shared, sandbox = tmp_path / "shared", tmp_path / "shared/task.0"
    assert outcome.lines == [
        f"0 2 0 {HERE} 0,1 0 p/s/t {sandbox} {shared} 0 {sandbox}",
        f"1 2 1 {HERE} 2,3 1 p/s/t {sandbox} {shared} 1 {sandbox}",
    ]


@SCOPES
def test_a_healthy_task_leaves_no_file_of_its_own(run, tmp_path, scope):
    outcome = run(recipe(":", pre_exec=("true",), exec_scope=scope), 2)
    assert (outcome.status, outcome.stderr) == (0, "")
    left = {path.name.removeprefix("task.0.") for path in (tmp_path / "shared/task.0").iterdir()}
    assert left == {"rank.sh", "launch.sh", "fork.sh", "out", "err", "status"}


@pytest.mark.parametrize(("scope", "times"), [("rank", 2), ("task", 1)])
def test_steps_run_in_order_and_as_often_as_the_scope_says(run, scope, times):
    names = ("pre_launch", "pre_exec", "post_exec", "post_launch")
    steps = {name: (f"echo {name}",) for name in names}
    printed = run(recipe("echo command", exec_scope=scope, **steps), 2).stdout.split()
    assert list(dict.fromkeys(printed)) == [*names[:2], "command", *names[2:]]
    assert [printed.count(name) for name in names] == [1, times, times, 1]


@SCOPES
def test_the_command_inherits_what_pre_exec_left(run, scope):
    pre_exec = (
        "mkdir -p 'a b'; cd 'a b'",
        "export A=\"$A\"$'+\\n+'\nplain=2",
        "unset GONE; greet() { echo hello; }; umask 027",
    )
    command = 'echo "${PWD##*/}" $(printenv A) $plain ${GONE-gone} $(greet) $(umask)'
    what = recipe(command, environment=(("A", "1"),), pre_exec=pre_exec, exec_scope=scope)
    assert run(what, 2, env={"GONE": "x"}).lines == ["a b 1+ + 2 gone hello 0027"] * 2


@SCOPES
def test_a_failed_pre_exec_is_named_and_stops_the_task(run, scope):
    what = recipe("echo ran", pre_exec=("true", "(exit 7)", "echo later"), exec_scope=scope)
    outcome = run(what, 2)
    assert (outcome.status, outcome.stdout) == (7, "")
    assert {(e.kind, e.status, e.detail) for e in outcome.failures} == {("pre_exec", 7, "(exit 7)")}


@SCOPES
@pytest.mark.parametrize("text", ["exit 3", "set -e; false; true", "if then", "echo 'open"])
def test_pre_exec_cannot_leave_without_a_report(run, scope, text):
    outcome = run(recipe("echo ran", pre_exec=(text,), exec_scope=scope), 2)
    assert outcome.status != 0 and outcome.stdout == ""
    assert {entry.kind for entry in outcome.failures} == {"pre_exec"}


@SCOPES
def test_strict_mode_in_pre_exec_breaks_nothing(pinned, scope):
    what = recipe(AFFINITY, pre_exec=("set -euo pipefail", "IFS=:"), post_exec=(":",), exec_scope=scope)
    outcome = pinned(what)
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.lines == [f"0 {REAL_CPUS[1]}", f"1 {REAL_CPUS[0]}"]


@SCOPES
def test_an_empty_path_breaks_only_what_needs_it(pinned, scope):
    emptied = {"pre_exec": ("export PATH= LD_LIBRARY_PATH=",), "exec_scope": scope}
    assert pinned(recipe(AFFINITY, **emptied)).lines == [f"0 {REAL_CPUS[1]}", f"1 {REAL_CPUS[0]}"]
    outcome = pinned(recipe("hostname", **emptied))
    assert outcome.status == 127
    assert {(e.kind, e.status, e.detail) for e in outcome.report} == {("command", 127, "PATH=")}


@pytest.mark.parametrize(
    ("command", "kind"), [("(exit 5)", "command"), ("exit 5", "exit"), ("exec sh -c 'exit 5'", "command")]
)
def test_post_exec_follows_a_failed_command_whose_status_stands(run, command, kind):
    outcome = run(recipe(command, post_exec=("echo after",)))
    assert (outcome.status, outcome.stdout) == (5, "after\n")
    assert [(e.kind, e.rank, e.node, e.status) for e in outcome.failures] == [(kind, 0, HERE, 5)]
    assert f"rank 0 on {HERE}: command failed with status 5" in outcome.stderr


@SCOPES
def test_a_failed_post_exec_fails_the_task(run, scope):
    outcome = run(recipe(":", post_exec=("(exit 4)",), exec_scope=scope), 2)
    assert (outcome.status, outcome.failures[0].kind) == (4, "post_exec")


def test_post_launch_follows_a_failed_post_exec(run):
    what = recipe(":", post_exec=("(exit 4)",), post_launch=("echo last",), exec_scope="task")
    outcome = run(what, 2)
    assert (outcome.status, outcome.stdout) == (4, "last\n")


def test_many_quick_ranks_all_count(run):
    outcome = run(recipe("echo $RP_RANK"), on(HERE, *[Slot((0,))] * 100))
    assert (outcome.status, len(outcome.lines)) == (0, 100)


@pytest.mark.parametrize("prefix", ["", "box --nv"])
@pytest.mark.parametrize("home", ["shared/task.0", "origin"])
@pytest.mark.parametrize(
    ("file", "executable", "expected"),
    [
        ("solver", "OMP_STACKSIZE=1G ./solver --fast", "1G --fast last"),
        ("solver", "A=é OMP_STACKSIZE='1 G' B=$(echo a b) solver", "1 G last"),
        ("bin/solver", "bin/solver", "last"),
        ("my solver (v2)", "my solver (v2)", "last"),
        ("T=300 K/solver", "T=300 K/solver", "last"),
    ],
)
def test_executables_are_shell_text_or_files(run, tmp_path, prefix, home, file, executable, expected):
    program(tmp_path / home / file, 'echo $BOX $OMP_STACKSIZE "$@"')
    program(tmp_path / "bin/box", 'shift; BOX=yes exec "$@"')
    outcome = run(recipe(executable, "last", prefix=prefix), env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})
    assert outcome.stdout == ("yes " if prefix else "") + expected + "\n"


def test_a_program_on_the_path_wins_over_a_file_of_its_name(run, tmp_path):
    program(tmp_path / "origin/echo", "exit 9")
    assert run(recipe("echo", "hi")).stdout == "hi\n"


def test_shell_text_is_pinned_too(pinned, tmp_path):
    program(tmp_path / "origin/solver", AFFINITY)
    assert pinned(recipe("OMP_STACKSIZE=1G ./solver --fast")).lines[0] == f"0 {REAL_CPUS[1]}"
    outcome = pinned(recipe(":"))
    assert (outcome.status, outcome.report) == (0, [])


def test_hostile_text_stays_text(run, tmp_path):
    environment = tuple((f"V{i}", (Part(text, literal=True),)) for i, text in enumerate(HOSTILE))
    names = (f"$V{i}" for i in range(len(HOSTILE)))
    outcome = run(recipe("printf '%s\\0'", *HOSTILE, *names, environment=environment), 1)
    assert outcome.stdout.split("\0")[:-1] == HOSTILE * 2
    assert not list(tmp_path.rglob("hit"))


@SCOPES
def test_a_hostile_directory_name_stays_text(tmp_path, scope):
    directory = tmp_path / 'it\'s $(touch hit), "a\nb" *'
    directory.mkdir()
    what = recipe("pwd", pre_exec=(":",), exec_scope=scope)
    task = Task(FORK, site(directory, {HERE: node()}), what, layout(**{HERE: 2}))
    run_here(task.line)
    assert task.outcome().lines == sorted(f"{task.sandbox}\n".splitlines() * 2)
    assert not list(tmp_path.rglob("hit"))


def test_a_variable_expands_only_if_it_is_set_and_not_verbatim(run):
    mixed = (Part("$A", literal=True), Part("/$A", literal=False))
    words = ("$A", "${A}x", "$EMPTY", "$NOT_SET", "${NOT_SET}/x", mixed, (Part(">", literal=True),))
    outcome = run(recipe("printf '[%s]'", *words, pre_exec=("A='1 *' EMPTY=",)))
    assert outcome.stdout == "[1 *][1 *x][][$NOT_SET][${NOT_SET}/x][$A/1 *][>]"


def test_operators_among_the_arguments_work(run):
    words = "a > f && echo b >> f && cat < f | tr a-z A-Z && ls missing 2> g || ls missing 2>&1 | wc -l"
    outcome = run(recipe("echo", *words.split()))
    assert (outcome.stdout, outcome.stderr) == ("A\nB\n1\n", "")


def test_cpus_that_are_not_all_open_leave_the_rank_unpinned(run):
    outcome = run(recipe(AFFINITY), on(HERE, Slot((REAL_CPUS[0], 4000))), pin=True)
    assert outcome.stdout.split() == ["0", *map(str, REAL_CPUS)]
    assert (outcome.status, [entry.kind for entry in outcome.report]) == (0, ["unpinned"])


@SCOPES
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "1"),
        ({"openmp": True}, "1 threads spread"),
        ({"openmp": True, "environment": (("OMP_PLACES", "cores"),)}, "1 cores spread"),
        ({"openmp": True, "pre_exec": ("export OMP_NUM_THREADS=3 OMP_PROC_BIND=false",)}, "3 threads false"),
    ],
)
def test_openmp_defaults_yield_to_the_user(pinned, scope, fields, expected):
    what = recipe("echo $OMP_NUM_THREADS $OMP_PLACES $OMP_PROC_BIND", exec_scope=scope, **fields)
    assert pinned(what).lines == [expected] * 2


@pytest.mark.parametrize(
    ("numbering", "given", "expected"),
    [
        ("node", None, "1 2 3 5 6 7"),
        ("step", None, "0 1 2 3 4 5"),
        ("launcher", "a,b,c,d,e,f", "a b c d e f"),
        ("launcher", None, "0 1 2 3 4 5"),
    ],
)
@SCOPES
def test_six_ranks_reach_six_devices_whatever_pre_exec_says(run, scope, numbering, given, expected):
    ids = (1, 2, 3, 5, 6, 7)
    what = recipe(
        "echo $RP_RANK $CUDA_VISIBLE_DEVICES", pre_exec=("export CUDA_VISIBLE_DEVICES=0",), exec_scope=scope
    )
    where = on(HERE, *(Slot((gpu,), (gpu,)) for gpu in ids))
    env = {"CUDA_VISIBLE_DEVICES": given} if given else {}
    outcome = run(what, where, node(gpus=8).with_gpus(ids), env, gpu_numbering=numbering)
    assert outcome.lines == [f"{rank} {device}" for rank, device in enumerate(expected.split())]
    assert {entry.detail for entry in outcome.remarks("gpus")} == {"CUDA_VISIBLE_DEVICES=0"}


def test_the_gpu_remark_is_made_once_and_beside_other_remarks(run, tmp_path):
    (tmp_path / "shared/task.0").mkdir(parents=True)
    (tmp_path / "shared/task.0/task.0.report").write_text("unpinned\t1\tn\t0\tno gpus\n")
    what = recipe(":", pre_exec=("unset CUDA_VISIBLE_DEVICES",))
    assert [entry.kind for entry in run(what).report] == ["unpinned", "gpus"]
    assert [entry.kind for entry in run(what).report] == ["unpinned", "gpus"]


@pytest.mark.parametrize(
    ("visibility", "expected"), [("rank", ["", "1", "3"]), ("node", ["1,3"] * 3), ("unmanaged", ["9"] * 3)]
)
def test_gpu_visibility(run, visibility, expected):
    where = on(HERE, Slot((0,)), Slot((1,), (3,)), Slot((2,), (1,)))
    what = recipe("printenv CUDA_VISIBLE_DEVICES", gpu_visibility=visibility)
    assert run(what, where, env={"CUDA_VISIBLE_DEVICES": "9"}).lines == expected


def test_amd_gpus_are_not_filtered_twice(run):
    what = recipe("env | grep _VISIBLE_", pre_exec=("export HIP_VISIBLE_DEVICES=0",))
    outcome = run(what, 2, env={"CUDA_VISIBLE_DEVICES": "-1"}, gpu_variable="ROCR_VISIBLE_DEVICES")
    assert outcome.lines == ["ROCR_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES=1"]


@pytest.mark.parametrize(("tiles", "hierarchy"), [(2, "FLAT"), (1, "COMPOSITE")])
def test_intel_gpu_ids_keep_their_meaning(run, tiles, hierarchy):
    topology = replace(node(), gpus=tuple(Gpu(i, (0,), i // tiles) for i in range(4)))
    what = recipe(
        "echo $ZE_AFFINITY_MASK $ZE_FLAT_DEVICE_HIERARCHY", pre_exec=("ZE_FLAT_DEVICE_HIERARCHY=x",)
    )
    assert run(what, 2, topology, gpu_variable="ZE_AFFINITY_MASK").lines == [
        f"0 {hierarchy}",
        f"1 {hierarchy}",
    ]


@SCOPES
def test_rank_groups_have_their_own_command_environment_and_threads(run, scope):
    programs = (
        Program("echo lead", ("$ROLE", "$OMP_NUM_THREADS"), threads=0),
        Program("echo crew", ("$ROLE", "$OMP_NUM_THREADS"), environment=(("ROLE", "$ROLE-gpu"),)),
    )
    where = on(HERE, Slot((0, 1, 2)), Slot((4, 5), (0,), group=1), Slot((6, 7), (1,), group=1))
    what = Recipe(programs, environment=(("ROLE", "any"),), pre_exec=(":",), exec_scope=scope)
    assert run(what, where).lines == ["crew any-gpu 1", "crew any-gpu 1", "lead any 3"]
