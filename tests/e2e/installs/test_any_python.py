"""What differs between builds and versions of Python. `.ci/installs` runs this under conda-forge's too.

Those are built for an old C library, so they lack some calls and options of `os`, whatever the system has.
"""

import ast
import importlib
import sys
from pathlib import Path

import pytest

from tests.support import product
from tests.support.resources import LOCAL, SLURM


def standard_names(source):
    """Yields each module of the standard library, with each name that the source takes from it."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {
        each.asname or each.name: each.name
        for node in nodes
        if isinstance(node, ast.Import)
        for each in node.names
    }
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            found = [(node.module, each.name) for each in node.names]
        elif (
            isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in imported
        ):
            found = [(imported[node.value.id], node.attr)]
        else:
            continue
        yield from (each for each in found if each[0].partition(".")[0] in sys.stdlib_module_names)


def missing_names(source):
    return [
        f"{module}.{name}"
        for module, name in standard_names(source)
        if not hasattr(importlib.import_module(module), name)
    ]


def test_this_python_has_every_name_that_the_source_takes_from_its_library():
    """This covers the paths that only a rare fault takes. Ask for an optional name with `getattr`."""
    assert missing_names("import os as o\nfrom time import nap\no.fork(); o.spoon()") == [
        "time.nap",
        "os.spoon",
    ]
    packages = ("ensemble", "launch_methods", "resource_configs")
    files = [file for package in packages for file in (product.ROOT / package).rglob("*.py")]
    assert len(files) > 100
    assert {str(file): names for file in files if (names := missing_names(file.read_bytes()))} == {}


@pytest.fixture(params=[LOCAL, SLURM], ids=["local", "slurm"])
def resource(request):
    if request.param is SLURM:
        request.getfixturevalue("slurm")
    return request.param


def test_tasks_start_in_every_way(resource):
    Path("bare").write_text("echo hello\n")
    Path("bare").chmod(0o755)
    leader = "import os; print('hello' if os.getsid(0) == os.getpid() else 'no session of its own')"
    ways = {
        "plain": {"command": "echo hello"},
        "shell": {"command": "true && echo hello"},
        "no_sandbox": {"command": "true && echo hello", "sandbox": False, "stdout": "own{{round}}.out"},
        "no_first_line": {"command": "./bare"},
        "session": {"command": sys.executable, "arguments": ["-S", "-c", leader]},
        "ranks": {"command": '[ "$ENSEMBLE_RANK" = 0 ] || echo hello', "ranks": 2},
    }
    failures = {
        "not_found": {"command": "/no/such/program"},
        "timeout": {"command": "sleep 200", "timeout": 1},
    }
    # After many short tasks, a worker starts the next in another way.
    short = {"name": "short{{n}}", "sweep": {"n": {"from": 1, "to": 40}}, "command": "/bin/true"}
    rounds = [
        [
            {"name": name + "{{round}}", "sweep": {"round": [number]}, **task}
            for name, task in (ways | failures).items()
        ]
        for number in (1, 2)
    ]
    stages = [{"tasks": tasks} for tasks in (rounds[0], [short], rounds[1])]
    product.run({"resource": resource, "on_failure": "continue", "stages": stages}, status=1)
    tasks = product.tasks()
    assert {product.output(tasks[f"{name}{number}"]) for name in ways for number in (1, 2)} == {"hello\n"}
    causes = {name: task["cause"]["kind"] for name, task in tasks.items() if task["state"] != "DONE"}
    assert causes == {f"{kind}{number}": kind for kind in failures for number in (1, 2)}
    assert not product.processes()


def test_calls_run_in_this_python(resource):
    script = f"""
        import sys, traceback
        from ensemble import Executor

        def middle(text):
            inner = lambda part: part[:-1]  # Slices are constants from Python 3.14.
            return inner(text[1:])

        with Executor(**{resource}) as pool:
            assert pool.submit(lambda: sys.version).result() == sys.version
            assert list(pool.map(middle, ["(a)", "(bc)"] * 50)) == ["a", "bc"] * 50
            assert pool.options(ranks=2).submit(middle, "(d)").result() == ["d", "d"]
            error = pool.submit(middle, None).exception()
            print(*traceback.format_exception(error))
    """
    assert 'script.py", line 7, in middle' in product.script(script).stdout
