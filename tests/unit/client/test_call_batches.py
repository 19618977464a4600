"""What an `Executor` sends for its calls."""

import itertools
import sys
import types

import pytest

from ensemble.client.executor import batches
from ensemble.client.executor.packed_functions import PackedFunctions
from ensemble.client.python.calls import Calls
from ensemble.functions import packing
from ensemble.model.task import PythonCall
from ensemble.workflow.objects import Compiler
from ensemble.workflow.task import Task


def test_calls_that_are_alike_form_sweeps_and_keep_their_uids_and_arguments():
    template = Compiler().task(Task(uid="call", function=print), "options")
    f, changed_f, g = (
        batches.CallKind(name[0], template, PythonCall("", name, "")) for name in ("f", "f2", "g")
    )
    # Call 999,998 has been withdrawn.
    kinds = {999_996: f, 999_997: f, 999_999: f, 1_000_000: f, 1_000_001: changed_f, 1_000_002: g}
    unsent = {batches.uid_of(number): (number, kind, f"{{{number}}}") for number, kind in kinds.items()}
    stages = [pipeline.stages[0] for pipeline in batches.pipelines(unsent, itertools.count(1))]
    assert [(stage.name, [sweep.size for sweep in stage.tasks.sweeps]) for stage in stages] == [
        ("f", [2, 2, 1]),
        ("g", [1]),
    ]
    assert [
        (task.uid, task.call.function, task.call.arguments) for stage in stages for task in stage.tasks
    ] == [(uid, kind.call.function, arguments) for uid, (_, kind, arguments) in unsent.items()]


@pytest.fixture
def calls(tmp_path):
    calls = Calls(None)
    calls.store.open(str(tmp_path))
    return calls


def script(source):
    exec(source, variables := {"__name__": "__main__"})
    return variables


def test_a_function_that_is_as_it_was_is_pickled_once(calls, monkeypatch):
    pickled, pack = [], calls.function
    monkeypatch.setattr(calls, "function", lambda function: pickled.append(function) or pack(function))
    f = script("import math\nk = 2\ndef g(n): return k * n\ndef f(n: int = 1): return math.sqrt(g(n))")["f"]
    functions = PackedFunctions(calls)
    functions.packed(int)  # The first use imports modules.
    for function in (f, f, f, abs, abs):
        functions.packed(function)
    assert pickled == [int, f, abs]


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("k = 1\ndef f(): return k", "k = 2"),
        ("k = 1\ndef f(): return k if k is not True else 2", "k = True"),
        ("k = [1]\ndef f(): return k[0]", "k[0] = 2"),
        ("k = 1\ndef f(): return [k for _ in 'a'][0]", "k = 2"),
        ("def f(): return abs(1)", "abs = lambda n: 2"),
        ("k = 1\ndef g(): return k\ndef f(): return g()", "k = 2"),
        ("def f(k=1): return k", "f.__defaults__ = (2,)"),
        ("k = [1]\ndef f(k=k): return k[0]", "k[0] = 2"),
        ("def f(*, k=1): return k", "f.__kwdefaults__['k'] = 2"),
        ("def f(): return getattr(f, 'k', 1)", "f.k = 2"),
        ("def f(): return 1", "f.__code__ = (lambda: 2).__code__"),
        ("class C: k = 1\ndef f(k=None): return C.k", "C.k = 2"),
        ("f = (lambda k: lambda: k)(1)", "f.__closure__[0].cell_contents = 2"),
        ("k = {0: 1}\nget = k.get\ndef f(): return get(0)", "k[0] = 2"),
    ],
)
def test_a_function_is_sent_as_it_is_now(calls, source, change):
    functions, variables = PackedFunctions(calls), script(source)
    functions.packed(int)
    before = functions.packed(variables["f"])
    assert packing.unpack(before, calls.store, mapped=False)() == 1
    exec(change, variables)
    after = functions.packed(variables["f"])
    assert after != before and packing.unpack(after, calls.store, mapped=False)() == 2


def test_a_submodule_that_is_imported_later_is_sent_too(calls, monkeypatch):
    package = types.ModuleType("some_package")
    package.__package__ = package.__name__
    monkeypatch.setitem(sys.modules, "some_package", package)
    functions, f = (
        PackedFunctions(calls),
        script("import some_package\ndef f(): return some_package.part")["f"],
    )
    functions.packed(int)
    before = functions.packed(f)
    monkeypatch.setitem(sys.modules, "some_package.part", types.ModuleType("some_package.part"))
    assert functions.packed(f) != before
