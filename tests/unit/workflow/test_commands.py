"""Tasks from the lines of a file, and from the words of a command."""

import io
import sys
from pathlib import Path

import pytest

from ensemble.client.command_request import request_from_lines
from ensemble.exceptions import Refused
from ensemble.model.key import task_keys
from ensemble.workflow import commands
from ensemble.workflow.overrides import NO_OVERRIDES

LIST = Path("list.txt")
TEXT = "#!/bin/sh\n./a {{x}} 'é\u2028' \n\n  # no\n\t./b # c:\\\n./a\\\\"


def listed(text, **fields):
    LIST.write_text(text)
    return commands.of_lines(LIST, fields)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_list_gives_the_same_however_it_is_saved_or_piped(encoding, end, monkeypatch):
    LIST.write_bytes(TEXT.replace("\n", end).encode(encoding))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LIST.read_bytes())))
    for file, place in ((LIST, "list.txt"), (commands.STDIN, "stdin")):
        found = commands.of_lines(file, {"ranks": "2"})
        assert [(found.place(t.uid), t.name, t.recipe.programs[0].executable) for t in found.tasks] == [
            (f"{place}:2: ", "line-2", "./a {{x}} 'é\u2028'"),
            (f"{place}:5: ", "line-5", "./b # c:\\"),
            (f"{place}:6: ", "line-6", "./a\\\\"),
        ]
        assert {(task.workdir, task.shape.ranks) for task in found.tasks} == {(str(Path.cwd()), 2)}


def test_an_inserted_line_changes_no_other_key():
    def keys(text):
        LIST.write_text(text)
        [pipeline] = request_from_lines(LIST, {}, NO_OVERRIDES).workflow.pipelines
        return set(task_keys(pipeline.stages[0]))

    before, after = keys("a\nb\nb\n"), keys("# new\nc\na\nb\nb\n")
    assert (len(before), len(after - before), before - after) == (3, 1, set())


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("a\nb \\\n  --fast\n", {}, "list.txt:2: the line ends in a backslash"),
        ("a\n\0", {}, "list.txt:2: this is not a text file"),
        ("# a\n", {}, "list.txt: there is no command"),
        ("{\\rtf1 a}", {}, "list.txt: it is rich text"),
        ("a", {"cores_per_rank": "0"}, "--cores-per-rank: "),
        ("a", {"name": "a/b"}, "--name: 'a/b' has a '/'"),
    ],
)
def test_a_bad_list_is_refused_with_its_place(text, fields, message):
    with pytest.raises(Refused) as caught:
        listed(text, **fields)
    assert str(caught.value).startswith(message)


def test_disbatch_s_directives_get_a_warning():
    [warning] = listed("a\n#DISBATCH BARRIER\nb\n").warnings
    assert warning.startswith("list.txt:2: ")


def test_a_program_s_name_is_no_shell_text():
    assert commands.of_words(["a=b", "c"], {}).tasks[0].recipe.programs[0].executable == "'a=b'"
    with pytest.raises(Refused, match="bash -c"):
        commands.of_words(["echo a | wc"], {})
