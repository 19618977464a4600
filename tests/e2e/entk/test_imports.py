"""`python -m ensemble.entk` is `python`, but for what `radical.entk` means."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import product


def entk(*words, status=0, **options):
    return product.finish(product.start(sys.executable, "-m", "ensemble.entk", *words, **options), status)


def test_every_form_of_import():
    script = """
        import builtins
        import ensemble
        import radical.entk as re
        import radical.entk.exceptions as ree
        import radical.entk.version
        import radical.pilot as rp
        import radical.pilot.states as rps
        from radical import entk
        from radical.entk import *
        from radical.entk.appman.appmanager import AppManager as DeepManager
        from radical.entk.exceptions import *
        from radical.entk.pipeline import Pipeline as DeepPipeline
        from radical.entk.stage.stage import Stage as DeepStage
        from radical.entk.states import DONE, FINAL
        from radical.entk.task.task import Task as DeepTask
        from radical.entk.tools import cache_darshan_env, get_provenance_graph
        from radical.entk.tools.provenance import extract_provenance_graph
        from radical.entk.utils import get_session_profile

        assert entk is re is radical.entk and re.exceptions is ree
        ours = (ensemble.AppManager, ensemble.Pipeline, ensemble.Stage, ensemble.Task)
        assert (AppManager, Pipeline, Stage, Task) == (DeepManager, DeepPipeline, DeepStage, DeepTask) == ours
        assert get_provenance_graph is ensemble.tools.get_provenance_graph

        assert (states.INITIAL, states.COMPLETED) == ("DESCRIBED", "EXECUTED")
        own = "SCHEDULING SUSPENDED SCHEDULED SUBMITTING DONE FAILED CANCELED".split()
        assert [getattr(states, name) for name in own] == own and FINAL == own[-3:]
        ranks = [states.state_numbers[name] for name in ("DESCRIBED", *own[:4], "EXECUTED", *FINAL)]
        assert ranks == sorted(ranks) and len(set(ranks)) == 7
        assert (rp.OpenMP, rp.MPI, rp.CUDA, rp.POSIX) == ("OpenMP", "MPI", "CUDA", "POSIX")
        assert rp.FAILED == rps.FAILED == states.FAILED

        kinds = (EnTKTypeError, EnTKValueError, EnTKMissingError)
        assert (ree.TypeError, ree.ValueError, MissingError) == kinds
        assert TypeError is builtins.TypeError and ValueError is builtins.ValueError
        assert all(map(issubclass, kinds, (TypeError, ValueError, AttributeError)))
        assert not any(issubclass(kind, EnTKError) for kind in kinds)
        assert "expected type: <class 'int'>" in str(EnTKTypeError(expected_type=int, actual_type=str))

        for suffix in ("", "_short", "_base", "_branch", "_detail", "_tag"):
            assert isinstance(getattr(re, "version" + suffix), str)
        assert re.version.startswith("1.") and ensemble.version in re.__version__
        assert not hasattr(re, "nothing") and not hasattr(rp, "Session")
        print("imported")
    """
    assert entk(product.write(script, "script.py")).stdout == "imported\n"


def test_the_script_cannot_tell_the_difference():
    Path("sub").mkdir()
    Path("sub/beside.py").write_text("")
    script = """
        import atexit, pickle, sys
        import beside

        class Mine:
            pass

        print(sys.argv, __name__, __file__, __spec__, __package__, __doc__, sys.path[0], sorted(globals()))
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))), sys.argv[0]))
        sys.exit(7)
    """
    words = (product.write(script, "sub/no-suffix"), "--help", "-m", "a b")
    plain = product.finish(product.start(sys.executable, *words), 7)
    assert "__main__.Mine" in plain.stdout
    assert entk(*words, status=7).stdout == plain.stdout


@pytest.mark.parametrize("text", ["def f():\n    return 1 / 0\nf()\n", "print('a'\n"])
def test_its_own_faults_have_their_own_tracebacks(text):
    plain = product.script(text, status=1)
    assert entk("script.py", status=1).stderr == plain.stderr


def test_a_module_can_be_run():
    Path("package").mkdir()
    Path("package/__init__.py").write_text("from radical.entk import Task")
    Path("package/__main__.py").write_text(
        "import sys\nfrom . import Task\nprint(__name__, sys.argv[1:], Task().uid)"
    )
    assert entk("-m", "package", "-c").stdout == "__main__ ['-c'] task.000000\n"


def test_children_of_multiprocessing_import_it_too():
    script = """
        import multiprocessing
        from radical.entk import Task

        def describe(task):
            task.name = "from a child"
            return task

        if __name__ == "__main__":
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(describe, [Task()]).name)
    """
    assert entk(product.write(script, "script.py")).stdout == "from a child\n" * 3


@pytest.mark.parametrize("has_init", [False, True])
def test_the_rest_of_radical_is_what_is_installed(has_init):
    for name in ("utils", "pilot", "entk"):
        Path(f"site/radical/{name}").mkdir(parents=True)
        Path(f"site/radical/{name}/__init__.py").write_text("real = True")
    if has_init:
        Path("site/radical/__init__.py").write_text("")
    Path("later/radical").mkdir(parents=True)
    Path("later/radical/repex.py").write_text("real = True")
    script = """
        import sys
        import radical.entk
        assert "radical.utils" not in sys.modules
        sys.path.append("later")
        from radical import entk, pilot, repex, utils
        print([hasattr(module, "real") for module in (entk, pilot, repex, utils)])
    """
    path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    done = entk(product.write(script, "script.py"), env=os.environ | {"PYTHONPATH": path})
    assert done.stdout == "[False, True, True, True]\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("import radical.utils as ru", "pip install 'radical.utils<1.103'"),
        ("from radical import utils", "pip install 'radical.utils<1.103'"),
        ("from radical.entk import ResourceManager", "Set `resource_desc`"),
        ("import radical.entk.execman.rp", "only the interface"),
        ("import radical.pilot as rp; rp.Session()", "only RADICAL-Pilot's constants"),
        ("import radical.entk as re; re.Task().exectuable = 'x'", "Did you mean 'executable'?"),
    ],
)
def test_what_is_lacking_is_said_with_its_line(line, words):
    # Hides a radical.utils or radical.pilot that happens to be installed.
    script = (
        f"import sys, pkgutil; pkgutil.extend_path.__code__ = (lambda path, name: path).__code__\n{line}\n"
    )
    said = entk(product.write(script, "script.py"), status=2).stderr
    assert said.startswith("error: script.py:2: ") and words in said and said.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "usage:"),
        (("-u", "x.py"), "usage:"),
        (("x.py",), "cannot read x.py"),
        (("-m", "a.b"), "no module a.b"),
    ],
)
def test_mistakes_on_the_command_line(words, said):
    assert said in entk(*words, status=2).stderr
