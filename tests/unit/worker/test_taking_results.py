"""Checks how results are taken from output and files, and how their rules are read."""

import random
import re
from pathlib import Path

import pytest

from ensemble import Task
from ensemble.exceptions import EnTKValueError
from ensemble.worker import output_search, results
from tests.support import yaml_reading


def take(data, pattern="", **order):
    """Returns the values and the notes, for stdout with a pattern, or else for a JSON file."""
    Path("out").write_bytes(data)
    rule = ("x", "", pattern) if pattern else ("", "out", "")
    found = results.take({"directory": ".", "rules": [rule], "digest": "", "stdout": "out"} | order)
    return dict(found["values"]), dict(found["notes"])


@pytest.mark.parametrize(
    ("printed", "value"),
    [
        (b"-12", -12), (b"1.0D+03", 1000.0), (b"-.5d-1", -0.05), (b"0.25+100", 0.25e100), (b"1e3", 1000.0),
        (b"NaN", ("nan",)), (b"-Infinity", ("-inf",)), (b"1e999", ("inf",)), (b"007", "007"), (b"2024-100", "2024-100"),
        (b"****", "****"), (b"caf\xe9", "caf\ufffd"), (b"  3.5  ", 3.5), (b"1_0", "1_0"), (b"9" * 30, "9" * 30),
    ],
)  # fmt: skip
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r", b""])
def test_the_last_match_gives_a_number_or_text(printed, value, ending):
    values, _ = take(b"\xff\x00\nE =0\nE =" + printed + ending, "^E =(.*)$")
    assert repr(values) == repr({"x": value})


def test_reading_in_blocks_finds_what_reading_the_whole_does(monkeypatch):
    for name, size in (("LONGEST_MATCH_BYTES", 24), ("_FIRST_BLOCK_BYTES", 48), ("BLOCK_BYTES", 70)):
        monkeypatch.setattr(output_search, name, size)
    rng = random.Random(1)
    for _ in range(40):
        lines = [rng.choice(["Å é", "x" * 9, "", "end."]) for _ in range(rng.randrange(120))]
        for _ in range(rng.randrange(3)):
            lines.insert(rng.randint(0, len(lines)), f"{rng.randrange(10**6)}\nLoop")
        text, ending = (
            "".join(f"{line}\n" for line in "\n".join(lines).split("\n")),
            rng.choice(["\n", "\r\n"]),
        )
        log = "".join(
            f"t 1 out| {line}\n{'u 1 out| 7' * rng.randrange(3)}\n" for line in text.splitlines()
        ).encode()
        for pattern in (r"(\d+)\nLoop", r"\A(.+)", r"(\S+)\n\Z", r"^(\d+)$"):
            expected = re.findall(pattern, text, re.MULTILINE)[-1:]
            plain, _ = take(text.replace("\n", ending).encode(), pattern)
            logged, _ = take(log, pattern, log=("out", "t 1 out| ", 0, len(log)))
            assert list(map(str, plain.values())) == list(map(str, logged.values())) == expected


def test_only_the_end_of_a_huge_output_is_read():
    with open("out", "wb") as out:
        out.seek(2**38)
        out.write(b"\nE = 1\n")
    order = {"directory": ".", "rules": [("x", "", r"E = (\d)")], "digest": "", "stdout": "out"}
    assert results.take(order)["values"] == [("x", 1)]
    Path("out").unlink()


def test_a_pattern_that_backtracks_is_cut_short_and_then_given_up(monkeypatch):
    monkeypatch.setattr(output_search, "BLOCK_SECONDS", 0.05)
    Path("out").write_text("a" * 60 + "!")
    order = {
        "directory": ".",
        "rules": [("bad", "", "(a+)+$"), ("good", "", "(!)")],
        "digest": "",
        "stdout": "out",
    }
    slow = results.SlowPatterns()
    for _ in range(3):
        assert slow.given_up(order) == []
        found = results.take(order)
        assert found["values"] == [("good", "!")]
        assert "takes too long" in dict(found["notes"])["bad"]
        slow.note(order, found["slow"])
    assert slow.given_up(order) == ["(a+)+$"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_file_gives_its_single_values(encoding):
    text = '{"a": 1, "b": "007", "c": NaN, "d": {}, "e": null, "f": 1%s, "g": "\\ud800"}\r\n' % ("0" * 30)
    values, notes = take(text.encode(encoding))
    assert values == {"a": 1, "b": "007", "c": ("nan",), "e": None, "f": "1" + "0" * 30, "g": "?"}
    assert list(notes) == ["d"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not JSON"),
        (b"{'a': 1}", "line 1"),
        (b"[1]", "no JSON object"),
        (b"[" * 10**5, "out "),
        (b" " * 2**21, "1 MiB"),
    ],
    ids=range(5),
)
def test_a_file_that_is_no_json_object_gives_a_note(data, words):
    values, notes = take(data)
    assert values == {}
    assert words in notes[""]


@pytest.mark.parametrize(
    ("rule", "line", "words"),
    [
        ("'E = (\\S+'", 5, "does not compile"),
        ("'E = \\S+'", 5, "has no group"),
        ('"\\bE = (.*)"', 5, "backspace"),
        ("\n        file: log\n        match: '{{n}}'", 7, "has no group"),
        ("\n        file: log\n        mach: '(x)'", 7, "match"),
        ('"E = (\\d)"', 5, "single quotes"),
        ("{file: log}", 5, "needs `match`"),
        ("'{{m}} (x)'", 5, "has no value"),
        ("[a, b]", 5, "single quotes"),
    ],
)
def test_a_bad_rule_is_refused_with_its_line(rule, line, words):
    document = f"tasks:\n  - command: x\n    sweep: {{n: [1, 2]}}\n    results:\n      e: {rule}\n"
    yaml_reading.assert_refused(document, f"run.yaml:{line}:", words)


def test_a_value_in_a_pattern_matches_itself():
    (task,) = yaml_reading.tasks(
        r"""
        variables: {whole: 'E = (\d{2})'}
        defaults: {results: {dropped: '(x)', kept: '{{whole}}'}}
        tasks:
          - command: x
            sweep: {s: ["Fe(OH)3.a"]}
            results: {dropped: null, "e-{{s}}": {file: "{{s}}.log", match: '{{s}} \{{2}(\d)'}}
        """
    )
    assert [(rule.name, rule.file, rule.pattern) for rule in task.results][-2:] == [
        ("kept", "", r"E = (\d{2})"),
        ("e-Fe(OH)3.a", "Fe(OH)3.a.log", r"Fe\(OH\)3\.a \{{2}(\d)"),
    ]


def test_python_takes_compiled_patterns_and_refuses_bad_ones():
    assert Task(results={"e": re.compile("e (.*)", re.IGNORECASE)}).results == {"e": "(?i)e (.*)"}
    with pytest.raises(EnTKValueError, match=r"results\.e: the regular expression has no group"):
        Task(results={"e": "x"})
