"""What every launch method promises, shown by running it."""

import pytest

from launch_methods import report
from launch_methods.layout import Layout, Slot
from launch_methods.recipe import ForRank, Program, Recipe
from launch_methods.registry import METHODS
from launch_methods.shell import join, quote
from tests.support.launch_harness import layout, recipe
from tests.support.launch_jobs import SETUPS, make_job, until

# Under jsrun's cgroups, the GPU variable counts within the resource set.
DEVICE = 'IFS=, read -ra open <<<"${JSM_GPU_ASSIGNMENTS:-0,1,2,3}"; gpu=${open[$CUDA_VISIBLE_DEVICES]}'
WHERE = f"{DEVICE}; echo $ENSEMBLE_RANK $(hostname -s) $gpu"


@pytest.fixture(params=SETUPS)
def job(request):
    return make_job(request, request.param)


def uneven(job):
    """Three ranks on one node and one on another, without the job's first node."""
    names = list(job.site.nodes)
    return layout(**{names[0]: 4}) if len(names) == 1 else layout(node2=3, node3=1)


def test_the_suite_covers_every_method():
    assert {method for method, _, _ in SETUPS.values()} == set(METHODS)


def test_every_rank_runs_once_where_the_session_will_say(job):
    planned = uneven(job)
    assert job.method.refusal(planned, job.site) is None
    # An outer launcher's variables must not be taken for this one's.
    job.env |= {"ENSEMBLE_FORK_RANK": "7", "PALS_RANKID": "7", "FLUX_TASK_RANK": "7"}
    outcome = job.run(recipe(WHERE, pre_exec=("export CUDA_VISIBLE_DEVICES=9",)), planned)
    assert outcome.status == 0, outcome.stderr
    actual = report.observed(outcome.report, planned) if job.method.picks_cores else planned
    assert outcome.lines == [f"{rank} {node} {slot.gpus[0]}" for rank, node, slot in actual.ranks()]
    assert len({line.split(maxsplit=1)[1] for line in outcome.lines}) == 4
    assert {entry.kind for entry in outcome.report} - {"placed"} == {"gpus"}


def test_ranks_follow_the_layout_and_not_the_job_unless_the_method_says_so(job):
    names = list(job.site.nodes)
    if job.method.ordered_nodes or job.method.picks_cores:
        backwards = layout(**dict.fromkeys(names, 1))
    else:
        backwards = layout(**dict(zip(reversed(names), (2, 2, 1), strict=False)))
    outcome = job.run(recipe("echo $ENSEMBLE_RANK $(hostname -s)"), backwards)
    assert outcome.lines == [f"{rank} {node}" for rank, node, _ in backwards.ranks()]


def test_rank_groups_share_one_world(job):
    slots = (Slot((0, 1, 2, 3)), Slot((4, 5), (1,), group=1), Slot((6, 7), (1,), group=1))
    planned = Layout.from_nodes((node, slots) for node in list(job.site.nodes)[:2])
    programs = (
        Program("echo $RP_RANK lead [$CUDA_VISIBLE_DEVICES]"),
        Program("echo $RP_RANK crew $RP_RANKS"),
    )
    outcome = job.run(Recipe(programs), planned)
    size = planned.size
    assert outcome.lines == [f"{r} crew {size}" if r % 3 else f"{r} lead []" for r in range(size)]


def test_pre_exec_runs_once_and_cannot_break_the_launcher(job):
    pre_exec = ("echo once; mkdir sub; cd sub", "export PATH= LD_LIBRARY_PATH=/nowhere TOKEN='a b'")
    what = recipe('echo "$TOKEN ${PWD##*/} [$PATH]"', pre_exec=pre_exec, exec_scope="task")
    outcome = job.run(what, uneven(job))
    assert (outcome.status, outcome.lines) == (0, ["a b sub []"] * 4 + ["once"]), outcome.stderr


def test_one_failed_rank_ends_the_task_and_is_named(job):
    planned = uneven(job)
    # Only a worker can end ranks that Hydra starts after the failure, and there is none here.
    fail = f"{until('[[ -e 0 && -e 1 && -e 2 ]]')}; (exit 5)"
    text = f"touch $RP_RANK; if ((RP_RANK == 3)); then {fail}; else sleep 50 && echo survived; fi"
    outcome = job.run(recipe(text), planned)
    assert outcome.status != 0 and "survived" not in outcome.lines
    first = outcome.failures[0]
    assert (first.kind, first.rank, first.status) == ("command", 3, 5)


def test_a_rank_that_is_killed_outright_fails_the_task(job):
    outcome = job.run(recipe("echo noise >&2; ((RP_RANK != 3)) || kill -KILL $$"), uneven(job))
    assert outcome.status != 0
    assert "noise\n" in outcome.stderr


def test_a_term_to_the_launch_ends_every_rank(job):
    task = job.task(recipe("sh -c 'echo $$ >>pids; exec sleep 50'"), uneven(job))
    pids = task.sandbox / "pids"
    pids.touch()
    job.shell(
        f"setsid {join(task.launch.argv)} </dev/null & launch=$!",
        until(f"(($(wc -l <{quote(str(pids))}) == 4))"),
        'kill -TERM -- "-$launch"',
        until(f"! ps -o stat= -p $(paste -sd, {quote(str(pids))}) | grep -qv Z"),
        f"touch {quote(str(task.sandbox))}/ended-within-the-job",
    )
    assert (task.sandbox / "ended-within-the-job").exists()


def test_tasks_and_workers_run_side_by_side(job):
    """Each of two tasks on one node waits for the other, so a launcher that queued them would time out."""
    shared, node = quote(job.site.shared), next(iter(job.site.nodes))
    meet = f"touch {shared}/$ENSEMBLE_GPUS; " + until(f"(($(ls {shared} | grep -cx '[0-3]') == 4))")
    tasks = [
        job.task(recipe(meet), Layout.from_nodes([(node, tuple(Slot((2 * i,), (i,)) for i in pair))]))
        for pair in ((0, 1), (2, 3))
    ]
    both = f"({tasks[0].line} & {tasks[1].line}; wait)"
    worker = f"hostname -s >{shared}/worker-$ENSEMBLE_NODE; " + until(f"[[ -e {shared}/stop ]]")
    if call := job.method.workers(job.site, ["/bin/bash", "-c", worker], list(job.site.nodes)):
        started = until(f"(($(ls {shared} | grep -c ^worker-) == {len(job.site.nodes)}))")
        job.shell(job.background(call), "workers=$!", started, both, f"touch {shared}/stop", "wait $workers")
        for name in job.site.nodes:
            assert (job.directory / "shared" / f"worker-{name}").read_text() == f"{name}\n"
    else:
        assert job.method.name in ("jsrun", "jsrun_flags")
        job.shell(both)
    assert [task.outcome().status for task in tasks] == [0, 0]


def test_ranks_meet_across_nodes(job):
    what = recipe(
        "echo $(<made); rp_sync_ranks a",
        pre_exec=(ForRank(3, "sleep 0.3; echo yes >made"), "rp_sync_ranks a"),
    )
    outcome = job.run(what, uneven(job))
    assert (outcome.status, outcome.lines) == (0, ["yes"] * 4), outcome.stderr
