"""Help and completion."""

import os
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from ensemble.cli import ensemble
from ensemble.exceptions import Refused
from tests.support.simulator.played_session import Simulation
from tests.support.simulator.specs import pipeline, stage, task


def offered(*words):
    found = ShellComplete(ensemble, {}, "ensemble", "_X").get_completions(list(words[:-1]), words[-1])
    return [item.value if item.type == "plain" else item.type for item in found]


def test_sessions_tasks_machines_and_choices_are_completed():
    Simulation([pipeline(name, stage("s", task("a"), task("b"))) for name in ("p1", "p2")], name="melt-1")
    assert offered("status", "") == ["last", "melt-1"]
    assert offered("resume", "me") == ["melt-1"]
    assert offered("report", "/scratch/") == ["dir"]
    assert offered("inspect", "last", "") == ["p1", "p2"]
    assert offered("cancel", "last", "p2") == ["p2/s/a", "p2/s/b"]
    assert offered("inspect", "absent", "") == []
    assert offered("inspect", "last", "--cause", "out") == ["out_of_memory"]
    assert offered("doctor", "ornl.f") == offered("run", "--resource", "ornl.f") == ["ornl.frontier"]


def test_bash_completes_with_the_line_from_the_help():
    Simulation([], name="melt-1")
    line = next(line for line in ensemble.epilog.splitlines() if "eval" in line)
    script = f'{line}; COMP_WORDS=(ensemble inspect m); COMP_CWORD=2; _ensemble_completion ensemble; echo "$COMPREPLY"'
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}) == b"melt-1\n"


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_the_options_of_a_submitted_command_are_its_own(dashes):
    words = ["--ranks", "2", "last", "--name", "a", *dashes, "prog", "--name", "b", "--", "-h"]
    given = ensemble.commands["submit"].make_context("submit", words).params
    assert (given["words"], given["given_name"]) == (("prog", "--name", "b", "--", "-h"), "a")


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("status last --on cluster", "--on goes before the command: ensemble --on HOST status"),
        ("--on run melt.yaml", "--on needs a host before the command: ensemble --on HOST run"),
        ("status melt", "begin with `ensemble --on HOST`"),
        ("run plain.txt", "with --each-line"),
        ("plan commented.sh", "with --each-line"),
    ],
)
def test_a_slip_on_the_command_line_gets_its_remedy(words, remedy):
    Path("plain.txt").write_text("./md 1\n./md 2\n")
    Path("commented.sh").write_text("./md 1\n# hot\n./md 2\n")
    with pytest.raises((click.UsageError, Refused), match=remedy):
        ensemble.main(words.split(), standalone_mode=False)
