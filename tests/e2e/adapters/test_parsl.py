"""What users of Parsl expect of an executor. tests/e2e/docs/test_other_tools.py has it on Slurm."""

import json
import textwrap
from pathlib import Path

from tests.support import product
from tests.support.needs import need, need_modules

# Importing Parsl changes how every exception is pickled, so it stays out of the tests' own process.
_START = """
import json, os, time
from pathlib import Path

import parsl
from parsl import Config, File, bash_app, join_app, python_app

from ensemble import Executor
from ensemble.adapters.parsl import EnsembleExecutor

def show(**futures):
    def outcome(future):
        error = future.exception()
        return f"{type(error).__name__}: {error}" if error else future.result()

    print(json.dumps({name: outcome(future) for name, future in futures.items()}))

@bash_app
def shell(text, stdout=None, outputs=(), walltime=None, parsl_resource_specification={}):
    return text
"""


def run(text):
    """Returns what the script has given to `show`."""
    need_modules("parsl")
    done = product.script(_START + textwrap.dedent(text))
    assert "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def states(name):
    return sorted(task["state"] for task in product.inspect()["tasks"] if name in task["path"].split("/"))


def test_apps_end_as_under_parsls_own_executors_and_the_session_is_true():
    got = run("""
        @python_app
        def read(inputs=()):
            return Path(inputs[0]).read_text()

        @python_app
        def flaky():
            if not Path("tried").exists():
                Path("tried").touch()
                raise OSError("once")
            return "twice"

        @python_app
        def divide(n):
            return 1 / n

        @join_app
        def both():
            return [divide(1), divide(2)]

        @python_app
        def variable(name, parsl_resource_specification={}):
            return os.environ[name]

        def asking(name="HOME", **specification):
            return variable(name, parsl_resource_specification=specification)

        executors = [EnsembleExecutor(Executor(cpus=2, gpus=1))]
        with parsl.load(Config(executors=executors, retry_handler=lambda error, _: str(error) != "once")):
            show(
                file=read(inputs=[shell("echo hello > a.txt", outputs=[File("a.txt")]).outputs[0]]),
                retried=flaky(),
                joined=both(),
                upstream=divide(divide(0)),
                raised=divide(0),
                status=shell("exit 3"),
                ranks=asking("ENSEMBLE_RANK", ranks=2),
                gpu=asking("ENSEMBLE_GPUS", gpus=1, memory=10, priority=1, running_time_min=0.5),
                too_large=asking(gpus=2),
                misspelt=asking(rnaks=2),
                uneven=asking(num_nodes=2, num_ranks=3),
                no_count=asking(num_nodes="two"),
                twice=asking(ranks=2, num_ranks=2),
            )
    """)
    values = {"file": "hello\n", "retried": "twice", "joined": [1, 0.5], "ranks": ["0", "1"], "gpu": "0"}
    assert {name: got.pop(name) for name in values} == values
    errors = {
        "upstream": ("DependencyError", ""),
        "raised": ("ZeroDivisionError", ""),
        "status": ("BashExitFailure", "code 3"),
        "too_large": ("Refused", "2 GPUs"),
        "misspelt": ("InvalidResourceSpecification", "'ranks'"),
        "uneven": ("InvalidResourceSpecification", "are not 3 ranks"),
        "no_count": ("InvalidResourceSpecification", "not 'two'"),
        "twice": ("InvalidResourceSpecification", "only one"),
    }
    for name, (kind, words) in errors.items():
        assert got[name].startswith(kind) and words in got[name], name
    assert states("divide") == ["DONE", "DONE", "FAILED", "FAILED"]
    assert states("shell") == states("flaky") == ["DONE", "FAILED"]


def test_a_bash_app_with_ranks_is_one_mpi_program(allreduce):
    need("mpirun")
    Path("all reduce").symlink_to(allreduce("openmpi"))
    got = run("""
        def mpi(text, **keywords):
            specification = {"num_nodes": 1, "num_ranks": "2", "pre_launch": ["echo once >> once.txt"]}
            return shell(text, parsl_resource_specification=specification, **keywords)

        with parsl.load(Config(executors=[EnsembleExecutor(Executor(cpus=2).options(priority=1))])):
            show(
                program=mpi("\\n  ${PARSL_MPI_PREFIX} './all reduce'\\n", stdout="logs/sum.out"),
                quoted=mpi("$PARSL_MPI_PREFIX touch 'a&b'", outputs=[File("a&b")]),
                status=mpi("exit 3"),
                missing=mpi("true", outputs=[File("nothing")]),
                slow=mpi("sleep 200", walltime=1),
                before=mpi("prepare && $PARSL_MPI_PREFIX solve"),
                after=mpi("$PARSL_MPI_PREFIX solve\\nrm input"),
                redirected=mpi("$PARSL_MPI_PREFIX solve > out"),
                nothing=mpi(None),
            )
    """)
    assert (got["program"], got["quoted"]) == (0, 0)
    assert Path("logs/sum.out").read_text().count("size=2") == 2
    assert Path("once.txt").read_text() == "once\n" * 5
    assert got["status"].startswith("BashExitFailure") and "code 3" in got["status"]
    assert got["missing"].startswith("MissingOutputs") and got["slow"].startswith("AppTimeout")
    assert all("`pre_launch` or `post_launch`" in got[name] for name in ("before", "after", "redirected"))
    assert "has to return its command" in got["nothing"]


def test_labels_share_a_job_and_the_cleanup_ends_what_is_left():
    got = run("""
        pool = Executor(cpus=1, gpus=1)
        executors = [EnsembleExecutor(pool), EnsembleExecutor(pool.options(gpus_per_rank=1), label="gpu")]

        @bash_app(executors=["gpu"])
        def endless():
            return "echo $ENSEMBLE_GPUS > .gpus; mv .gpus gpus; sleep 200"

        with parsl.load(Config(executors=executors, retries=2)):
            left = endless()
            while not Path("gpus").exists():
                time.sleep(0.01)
        print(json.dumps(Path("gpus").read_text()))
    """)
    assert got == "0\n"
    assert states("endless") == ["CANCELED"]
    assert not product.processes()
