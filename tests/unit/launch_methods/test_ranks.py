"""Entries for one rank, the barrier between ranks, and the node's own disk."""

import msgspec
import pytest

from launch_methods import barrier
from launch_methods.recipe import ForRank, Recipe
from launch_methods.registry import FORK
from launch_methods.shell import join
from tests.support.launch_harness import HERE, Task, layout, node, recipe, run_here, site

SCOPES = pytest.mark.parametrize("scope", ["rank", "task"])
GAVE_UP = "another rank has failed, or has ended without coming here"


@pytest.fixture
def task(tmp_path):
    def task(what, ranks=3, attempt="1", **settings):
        where = site(tmp_path, {HERE: node()}, **settings)
        return Task(FORK, where, what, layout(**{HERE: ranks}), ENSEMBLE_ATTEMPT=attempt)

    return task


def run(task, **variables):
    run_here(task.line, **variables)
    return task.outcome()


def run_unwatched(task):
    """As under a launcher that ends no rank when another fails."""
    task.file("fork.sh").write_text(
        f"for rank in {join(map(str, range(task.request.layout.size)))}; do\n"
        f"    {{ ENSEMBLE_FORK_RANK=$rank {join(task.request.rank_command)}; echo $rank: $?; }} &\n"
        "done; wait\n"
    )
    return run(task)


@SCOPES
def test_an_entry_for_one_rank_runs_there_in_its_turn(task, scope):
    what = recipe(
        "A+=-",
        pre_exec=("A=a", ForRank(1, "A+=b"), "A+=c", ForRank(0, "A+=d # why"), ForRank(7, "false")),
        post_exec=(ForRank(2, "A+=e"), "echo $RP_RANK $A"),
        exec_scope=scope,
    )
    assert run(task(what)).lines == ["0 acd-", "1 abc-", "2 ac-e"]


def test_a_failed_entry_names_its_rank(task):
    outcome = run(task(recipe(":", pre_exec=(ForRank(1, "(exit 4)"),))))
    assert [(e.kind, e.rank, e.status, e.detail) for e in outcome.failures] == [
        ("pre_exec", 1, 4, "(exit 4)")
    ]


def test_entries_survive_the_journal():
    what = recipe(":", pre_exec=("a", ForRank(0, "b")), post_exec=(ForRank(2, ""),))
    assert msgspec.json.decode(msgspec.json.encode(what), type=Recipe) == what


def meeting(mark, call="rp_sync_ranks 'the same/name'"):
    """One rank is late. All then say how many have come."""
    late = f"[[ $RP_RANK != {mark % 3} ]] || sleep 0.2"
    return f"{late}; : >came.{mark}.$RP_RANK; {call}; came=(came.{mark}.*); echo {mark} ${{#came[@]}}"


def test_no_rank_passes_until_all_have_come(task):
    what = recipe(
        f"{meeting(1)}; {meeting(2, '(rp_sync_ranks x)')}",
        pre_exec=("set -euC; IFS=x", meeting(0)),
        post_exec=(meeting(3), "PATH=; rp_sync_ranks"),
    )
    outcome = run(task(what))
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.lines == [f"{mark} 3" for mark in range(4) for _ in range(3)]


@pytest.mark.parametrize("options", ["set -f", "shopt -s failglob", "GLOBIGNORE='/*'", "set -euC"])
def test_neither_the_users_options_nor_an_odd_name_disturb_a_barrier(task, options):
    meetings = f"rp_sync_ranks '*:[a]/..'; rp_sync_ranks {'é' * 300}; rp_sync_ranks -"
    outcome = run(task(recipe(f"{meetings}; echo passed", pre_exec=(options,))))
    assert (outcome.status, outcome.stderr, outcome.lines) == (0, "", ["passed"] * 3)


@pytest.mark.parametrize("attempt", ["1", "2"])
def test_an_earlier_start_neither_releases_nor_fails_a_barrier(task, attempt):
    assert run(task(recipe("rp_sync_ranks a; rp_sync_ranks a; ((RP_RANK)) || rp_sync_ranks a"))).status == 1
    outcome = run(task(recipe(meeting(1, "rp_sync_ranks a")), attempt=attempt))
    assert (outcome.status, outcome.lines) == (0, ["1 3"] * 3)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("step", ["pre_exec", "command", "sourced"])
def test_nobody_waits_for_a_rank_that_has_failed(task, tmp_path, rank, step):
    fail, wait = f"if ((RP_RANK == {rank})); then (exit 5); fi", "rp_sync_ranks a; echo passed"
    (tmp_path / "wait.sh").write_text(wait)
    what = {
        "pre_exec": recipe(wait, pre_exec=(fail,)),
        "command": recipe(f"{fail} && {{ {wait}; }}", post_exec=("rp_sync_ranks b", "echo passed")),
        "sourced": recipe(f". {tmp_path}/wait.sh", pre_exec=(fail,)),
    }[step]
    outcome = run_unwatched(task(what))
    assert outcome.lines == [f"{each}: {5 if each == rank else 1}" for each in range(3)]
    assert (outcome.failures[0].rank, outcome.failures[0].status) == (rank, 5)
    assert f"rp_sync_ranks a: {GAVE_UP}" in outcome.stderr


def test_nobody_waits_for_a_rank_that_has_ended_well(task):
    outcome = run_unwatched(task(recipe("((RP_RANK == 1)) || rp_sync_ranks a")))
    assert outcome.lines == ["0: 1", "1: 0", "2: 1"]


def test_ranks_at_different_barriers_fail(task):
    outcome = run_unwatched(task(recipe("rp_sync_ranks at$RP_RANK; echo passed"), 2))
    assert outcome.lines == ["0: 1", "1: 1"]
    assert "rp_sync_ranks at0: rank 1 is at 'at1' instead" in outcome.stderr


def test_a_pre_exec_that_runs_once_passes_and_leaves_the_ranks_their_barrier(task):
    outcome = run(task(recipe(meeting(1), pre_exec=("rp_sync_ranks a",), exec_scope="task")))
    assert (outcome.status, outcome.lines) == (0, ["1 3"] * 3)


@pytest.mark.parametrize(("text", "ranks"), [("rp_sync_ranks a", 1), ("source /dev/null", 3)])
def test_ranks_that_meet_nobody_write_nothing(task, text, ranks):
    made = task(recipe(text), ranks)
    assert run(made).status == 0
    assert not made.file("sync").exists()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        *(
            (text, True)
            for text in ("rp_sync_ranks a", "source x", ". x", "a;. x", "if a; then source x; fi")
        ),
        *((text, False) for text in ("./x a", "cp a . && b", "cd .. ", "ls .", "resource x", "x --source a")),
    ],
)
def test_the_barrier_is_rendered_only_where_it_may_be_called(text, wanted):
    recipes = recipe(text), recipe(":", pre_exec=(text,)), recipe(":", post_exec=(ForRank(1, text),))
    assert [barrier.is_wanted(what) for what in recipes] == [wanted] * 3


@pytest.mark.parametrize(
    ("setting", "tmpdir", "expected"),
    [("", "", "/tmp"), ("", "/t", "/t"), ("$ROOT/a b", "/t", "{}/a b"), ("$ROOT/absent", "/t", "/t")],
)
@SCOPES
def test_every_rank_learns_the_nodes_own_disk(task, tmp_path, scope, setting, tmpdir, expected):
    (tmp_path / "a b").mkdir()
    what = recipe("printenv NODE_LFS_PATH RP_TMP SEEN", pre_exec=("export SEEN=$RP_TMP",), exec_scope=scope)
    outcome = run(task(what, 2, local_scratch=setting), ROOT=str(tmp_path), TMPDIR=tmpdir)
    assert outcome.lines == [expected.format(tmp_path)] * 6
