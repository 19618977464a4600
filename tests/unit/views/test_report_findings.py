"""The report's entries, submissions and groups of failures, and what its drawings are given."""

import shutil
from itertools import combinations
from pathlib import Path

import pytest

from ensemble.model.cause import Cause
from ensemble.session.directory import Session
from ensemble.views.outputs import Output
from ensemble.views.report.drawing.gpu_shares import GpuShares
from ensemble.views.report.findings import failures
from ensemble.views.report.findings.facts import Facts
from ensemble.views.report.findings.general_names import Named, general_names
from ensemble.views.report.sections.graph_layout import HEIGHT, WIDTH, lay_out
from tests.support import product
from tests.support.report_runs import facts_of, study
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import bag, pipeline, stage, task
from tests.support.simulator.workers import FAILURE, Fate


def graph(facts):
    return {
        entry.name: (dict(entry.counts), [each.name for each in entry.after]) for entry in facts.entries.all
    }


def submissions(facts):
    return [
        {reason: [task.spec.name for task in tasks] for reason, tasks in each.by_reason()}
        for each in facts.submissions
    ]


def stored(name):
    return Facts(
        Session(Path(shutil.copytree(product.ROOT / "tests/stored" / name / "session", name)).absolute()), 2e9
    )


@pytest.mark.parametrize(
    ("copies", "expected"),
    [
        (
            [
                ("md-1-1", {"T": "1", "seed": "1"}),
                ("md-1-2", {"T": "1", "seed": "2"}),
                ("md-2-1", {"T": "2", "seed": "1"}),
            ],
            ["md-{{T}}-{{seed}}"],
        ),
        ([(f"{step}-{x}", {"x": x}) for step in ("a", "anneal") for x in "ab"], ["a-{{x}}", "anneal-{{x}}"]),
        ([(f"step{n}-{x}", {"x": x}) for n in "12" for x in "12"], ["step1-{{x}}", "step2-{{x}}"]),
        ([(name, {"cif": f"/s/{name}.cif"}) for name in ("NaCl", "KBr")], ["{{cif.stem}}"]),
        ([(x + y, {"x": x, "y": y}) for x in ("h", "he") for y in "ab"], ["{{x}}{{y}}"]),
        ([(f"sim-{n}", {}) for n in range(3)] + [("fit", {})], ["sim-*", "fit"]),
        ([(f"mol{letter}", {}) for letter in "abcdefghijklmnop"], ["*"]),
        ([(f"x{n:03}", {"n": f"v{n}"}) for n in range(300)], ["x*"]),
    ],
)
def test_the_copies_of_an_entry_get_its_name_back(copies, expected):
    names = general_names([Named("", name, tuple(values.items()), False) for name, values in copies])
    assert set(names) == set(expected)


def test_the_graph_has_entries_with_their_counts_and_what_they_come_after():
    runs = "p/s/md-{{T}}-{{model}}-{{seed}}"
    assert graph(facts_of(study())) == {
        runs: ({"DONE": 17, "FAILED": 1}, []),
        "p/s/mean-{{T}}": ({"DONE": 3}, [runs]),
    }


def test_stages_of_many_pipelines_and_of_many_cycles_are_one_entry_each():
    def stages():
        return [stage(f"{name}-{n}", task("t")) for n in range(10) for name in ("md", "swap")]

    played = Simulation([pipeline(f"case-{n}", *stages()) for n in range(3)]).start(1).run(15)
    assert graph(facts_of(played)) == {
        "case-*/md-*/t": ({"DONE": 3, "PENDING": 27}, ["case-*/swap-*/t"]),
        "case-*/swap-*/t": ({"RUNNING": 3, "PENDING": 27}, ["case-*/md-*/t"]),
    }


def test_arrows_run_to_the_right_and_between_the_boxes():
    layout = lay_out({0: [3], 1: [0, 1], 2: [0], 3: [0, 1, 2], 4: []})
    for (x, y), (other_x, other_y) in combinations(layout.corners.values(), 2):
        assert abs(x - other_x) > WIDTH or abs(y - other_y) > HEIGHT
    assert len(layout.arrows) == 5 and all(arrow == sorted(arrow) for arrow in layout.arrows)
    passing = [point for arrow in layout.arrows for point in arrow[1:-1]]
    assert passing
    assert not any(
        x <= at <= x + WIDTH and y <= top <= y + HEIGHT
        for at, top in passing
        for x, y in layout.corners.values()
    )


def test_a_resume_says_why_each_task_runs_again():
    fates = {"good": Fate(1), "bad": Fate(1, FAILURE), "long": Fate(99), "late": Fate(1)}
    tasks = [
        pipeline("p", stage("a", task("good"), task("long")), stage("b", task("late"))),
        *bag(task("bad")),
    ]
    played = Simulation(tasks, lambda t: fates[t.spec.name]).start(1).run(10).stop()
    facts = facts_of(played.resume(retry_failed=True).start(1).run())
    assert submissions(facts) == [
        {"it is new": ["good", "long", "late", "bad"]},
        {"it was cut off": ["long"], "it had not run yet": ["late"], "it failed": ["bad"]},
    ]
    assert [each.kept for each in facts.submissions] == [0, 1]


def test_the_submissions_of_stored_sessions():
    assert submissions(stored("format-2-campaign"))[1:] == [
        {"it is new": ["md-290"], "it comes after md-290, which runs": ["table"]},
        {"it is new": ["extra"]},
        {"`--rerun` names it": ["md-290"]},
    ]
    assert [list(each) for each in submissions(stored("format-1"))] == [
        ["it is new"],
        ["it was edited", "it failed", "it was skipped"],
    ]
    assert [list(each) for each in submissions(stored("format-1-script"))] == [
        ["it is new", "the script added it later"]
    ]


def test_groups_of_failures_go_by_status_and_by_what_was_printed(monkeypatch):
    def fate(each):
        text = (
            f"KeyError: 'mass' in /scratch/{each.spec.name}"
            if each.index % 2
            else f"ERROR: Lost atoms: {each.index}"
        )
        return Fate(1, Cause("exit", "status 1", 0, f"n{each.index}"), stderr=f"{text}\nWarning: slow\n")

    played = Simulation(bag(*(task(f"t{i}") for i in range(7))), fate).start(1).run()
    groups = facts_of(played).failures.groups
    assert [(len(each.tasks), each.error_line) for each in groups] == [
        (4, "ERROR: Lost atoms: 0"),
        (3, "KeyError: 'mass' in /scratch/t1"),
    ]
    assert (groups[0].cause.rank, groups[0].cause.node) == (0, None)
    monkeypatch.setattr(failures, "OUTPUTS_READ", 2)
    assert [(len(each.tasks), bool(each.output)) for each in facts_of(played).failures.groups] == [
        (1, True),
        (1, True),
        (5, False),
    ]


@pytest.mark.parametrize(
    ("stderr", "stdout", "line"),
    [
        (
            "WARNING: failed to find a GPU",
            "step 1\nERROR: Lost atoms\nLast command: run",
            "ERROR: Lost atoms",
        ),
        ("Warning: old", "step 1\nit blew up", "it blew up"),
        ("no luck", "step 1", "no luck"),
    ],
)
def test_the_error_line_may_be_in_either_stream(stderr, stdout, line):
    assert Output((("stderr", stderr), ("stdout", stdout))).error_line == line


def test_shares_of_a_gpu_never_overlap_even_when_the_free_part_is_in_pieces():
    shares, quarter = GpuShares(), 250_000
    assert [shares.take("gpu", quarter, 0, end) for end in (5, 9, 5, 9)] == [
        ((at * quarter, (at + 1) * quarter),) for at in range(4)
    ]
    assert shares.take("gpu", 2 * quarter, 5, 9) == ((0, quarter), (2 * quarter, 3 * quarter))
    assert shares.take("gpu", 2 * quarter, 9, 20) == ((0, 2 * quarter),)
