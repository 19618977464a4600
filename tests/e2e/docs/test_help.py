"""Each command's help ends with examples that work, and the help and the manual use the same words."""

import re
import shlex
from itertools import takewhile

import click
import pytest
from click.testing import CliRunner

from ensemble.cli import ensemble as command_line
from tests.support import manual

# What the manual says in their place: per rank, the next job, the workflow directory, similar tasks, a workflow.
OLD_WORDS = (
    r"\b(MB|row|line|value|result) a (rank|node|task)\b|further job|your side|like tasks|an ensemble\b"
)


def help_of(*words):
    return CliRunner().invoke(command_line, [*words, "--help"], prog_name="ensemble").output


def parsed_command(example):
    """Parses a command line without running it, and returns the name of its command."""
    words = list(takewhile(lambda word: word != ">", shlex.split(example, comments=True)))
    arguments = words[words.index("ensemble") + 1 :]
    command_line.make_context("ensemble", list(arguments))
    name, *rest = arguments[2:] if arguments[0] == "--on" else arguments
    command_line.commands[name].make_context(name, rest)
    return name


def examples(text):
    (section,) = re.findall(r"\n +Examples?:\n((?: +\S.*\n)+)", text)
    return section.splitlines()


@pytest.mark.parametrize("name", command_line.commands)
def test_a_command_has_examples_of_itself_that_parse(name):
    assert {parsed_command(example) for example in examples(help_of(name))} == {name}


def test_the_overview_has_examples_that_parse_and_cuts_no_summary_short():
    text = help_of()
    assert {parsed_command(example) for example in examples(text)} >= {"plan", "run", "results"}
    assert "..." not in text.partition("Commands:")[2]


@pytest.mark.parametrize("example", ["ensemble run --no-such-option", "ensemble share last"])
def test_a_wrong_example_is_noticed(example):
    with pytest.raises(click.UsageError):
        parsed_command(example)


def test_the_help_and_the_manual_use_the_same_words():
    texts = {name: help_of(name) for name in command_line.commands}
    texts |= {page: path.read_text() for page, path in manual.PAGES.items()}
    found = {name: re.search(OLD_WORDS, " ".join(text.split())) for name, text in texts.items()}
    assert {name: words[0] for name, words in found.items() if words} == {}
