"""A small run is nearly all imports, so its processes must not load what they do not need."""

import json
import sys
from pathlib import Path

from tests.support import product

# The client lists its modules when it submits the job, and the pilot and its worker when they end.
PROGRAM = """
import json, os, sys
from ensemble.cli import main
from ensemble.session import snapshot, submission

listing = f"import json; open({os.getcwd()!r} + '/' + sys.argv[1], 'w').write(json.dumps(loaded))"
snapshot._MAIN = snapshot._MAIN.replace(
    "sys.stdout.flush()", "loaded = [name for name in sys.modules if sys.modules[name]]; " + listing
)
submit = submission.submit

def list_and_submit(*arguments, **options):
    with open("client", "w") as stream:
        json.dump(list(sys.modules), stream)
    return submit(*arguments, **options)

submission.submit = list_and_submit
main()
"""
BY_NONE = {
    "cloudpickle",
    "difflib",
    "importlib.metadata",
    "psutil",
    "pydantic",
    "rich",
    "ssl",
    "statistics",
    "zipfile",
    "launch_methods.flux",
    "ensemble.journal.format1",
    "ensemble.summary.census",
    "ensemble.batch.pbs",
}
UNWANTED = {
    "client": {
        *("asyncio", "logging", "socket", "ensemble.pilot", "ensemble.session.transfer"),
        *("ensemble.batch.slurm", "ensemble.cli.sessions", "ensemble.client.doctor"),
        *("ensemble.mirrors", "ensemble.scheduler.queue", "ensemble.workflow.resolver", "tempfile"),
    },
    "pilot": {"click", "yaml", "ensemble.batch.slurm", "ensemble.pilot.link", "ensemble.pilot.node_releases"},
    "worker": {
        *("asyncio", "dataclasses", "encodings.idna", "logging", "msgspec", "pathlib", "shutil"),
        "ensemble.worker.python_pool",
    },
}
NEEDED = {"client": "yaml", "pilot": "asyncio", "worker": "ensemble.worker.main"}


def test_a_run_of_one_task_loads_no_heavy_module_that_it_does_not_need():
    file = product.write({"tasks": [{"command": "/bin/true"}]})
    product.finish(product.start(sys.executable, "-c", PROGRAM, "run", file))
    for process, unwanted in UNWANTED.items():
        loaded = set(json.loads(Path(process).read_text()))
        assert NEEDED[process] in loaded
        assert loaded & (unwanted | BY_NONE) == set(), process


def test_a_script_loads_none_either():
    text = """
        import json, sys
        from ensemble import AppManager, Executor, Task

        AppManager().resource_desc = {"resource": "local.localhost", "cpus": 1, "walltime": 5}
        Task(executable="true", ranks=2, gpus_per_rank=0.5, environment={"A": 1})
        Executor(cpus=1)
        print(json.dumps(list(sys.modules)))
    """
    needed = {"cloudpickle", "ensemble.summary.census"}
    unwanted = BY_NONE - needed | {"asyncio", "click", "ensemble.pilot", "ensemble.batch.slurm"}
    assert unwanted.intersection(json.loads(product.script(text).stdout)) == set()
