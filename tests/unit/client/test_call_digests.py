"""The digests by which an incremental run knows that a function and its arguments are the same."""

import functools
import random
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from ensemble import Task
from ensemble.client.python.digests import Digests
from ensemble.model.task import PythonCall
from ensemble.workflow.objects import Compiler
from ensemble.workflow.work import what_differs, without_digests

SOURCE = '''
import contextlib, dataclasses, enum, functools, logging, math, random
import helpers

SCALE, UNUSED = 2, 1
log = logging.getLogger("study")

class Mode(enum.Enum):
    FAST = "fast"

@dataclasses.dataclass
class Model:
    """A model."""
    depth: int = 3

    @property
    def size(self):
        return self.depth * 4

@functools.cache
def even(n):
    return n == 0 or odd(n - 1)

def odd(n):
    return n != 0 and even(n - 1)

@contextlib.contextmanager
def guard():
    yield 6

def make(offset):
    def work(x, power=7):
        import late
        log.info("at work")
        with guard():
            names = [each for each in "abc" if each in {"a", "b", "word"}]
        return math.sqrt(x) * SCALE + offset + Model().size + even(x) + helpers.shift(), Mode.FAST, random.random()
    return work

work = make(5)
'''
HELPERS = "STEP = 8\ndef shift():\n    return STEP\ndef other():\n    return 'other'\n"
LATE = "from deep import inner\nLIMIT = 9\n"
MAIN = """
from ensemble import Task
from ensemble.client.python.digests import Digests
print(Digests().of((work, {"x", "y", frozenset("abcd")}, {key: 1 for key in {"p", "q", "r"}}), "", Task()).text)
"""


def digest(value):
    return Digests().of(value, "", Task()).text


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Gives the digest of `work` after a replacement in all its files, which lie in a new place each time."""

    def edited(old="", new=""):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        (directory / "deep").mkdir(parents=True)
        files = {
            "study": SOURCE,
            "helpers": HELPERS,
            "late": LATE,
            "deep/__init__": "",
            "deep/inner": "Z = 10",
        }
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (directory / f"{name}.py").write_text(text.replace(old, new) if old else text)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(directory)
            try:
                return digest(__import__("study").work)
            finally:
                del sys.modules["study"], sys.modules["helpers"]

    return edited


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("\n", "\n\n# A comment.\n"),
        ("A model.", "The model."),
        ("        import late", '        """Works."""\n        import late'),
        ("= 2, 1", "= 2, 0"),
        ("'other'", "'another'"),
    ],
)
def test_what_a_function_does_not_use_is_no_change(edited, old, new):
    assert edited(old, new) == edited()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 2, 1", "= 3, 1"),
        ('"fast"', '"slow"'),
        ("int = 3", "int = 4"),
        ("* 4", "+ 4"),
        ("n != 0", "n > 0"),
        ("make(5)", "make(5.0)"),
        ("yield 6", "yield 0"),
        ("power=7", "power=1"),
        ("STEP = 8", "STEP = 0"),
        ("LIMIT = 9", "LIMIT = 0"),
        ("Z = 10", "Z = 0"),
        ('"word"', '"other"'),
        ("math.sqrt", "math.exp"),
    ],
)
def test_what_it_uses_is_a_change(edited, old, new):
    assert edited(old, new) != edited()


def test_a_digest_is_the_same_under_any_hash_seed(tmp_path, monkeypatch):
    Path(tmp_path, "helpers.py").write_text(HELPERS)
    Path(tmp_path, "main.py").write_text(SOURCE + textwrap.dedent(MAIN))
    found = set()
    for seed in ("1", "2"):
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        found.add(subprocess.check_output([sys.executable, tmp_path / "main.py"]))
    assert len(found) == 1


def test_arguments_go_by_their_values():
    def values():
        circle = []
        circle.append(circle)
        return [
            *(
                1,
                1.0,
                True,
                "1",
                b"1",
                [1],
                (1,),
                {1},
                {1: 2},
                {2: 1},
                Path("a"),
                Path("b"),
                circle,
                10**5000,
            ),
            *(np.arange(6), np.arange(6.0), np.arange(6).reshape(2, 3), np.arange(12)[::2], np.sin, np.cos),
            *(random.Random(1), random.Random(2), functools.partial(max, 1), functools.partial(min, 1)),
            *((lambda: 1, lambda: 2), (lambda: 2, lambda: 1), threading.Lock()),
        ]

    first = list(map(digest, values()))
    assert first == list(map(digest, values()))
    assert len(set(first)) == len(first)


def test_a_few_plain_arguments_are_told_apart_too():
    def given(*args, **kwargs):
        return Digests().of_arguments(repr((args, kwargs)), Task(function=max, args=args, kwargs=kwargs))

    assert given(1, a="x", b=2) == given(1, b=2, a="x")
    assert len({given(1), given(1.0), given(True), given("1"), given(a=1), given(b=1), given([1])}) == 7
    assert given("cat task.000003/out").uid_words == {"task.000003/out"}


def test_a_call_without_digests_is_compared_by_its_pickled_arguments():
    spec = Compiler().task(Task(function=max), "task")
    new = replace(spec, call=PythonCall("", "function", "arguments", code="code", given="given"))
    assert what_differs(without_digests(new), new) is None
    other = replace(new, call=replace(new.call, arguments="others"))
    assert what_differs(without_digests(new), other) == "its arguments"
    assert what_differs(new, other) is None
    assert what_differs(new, replace(new, call=replace(new.call, code="edited"))) == "its function"
