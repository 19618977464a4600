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
    "psutil",
    "pydantic",
    "rich",
    "ssl",
    "ensemble.journal.format1",
    "ensemble.summary.census",
    "ensemble.batch.pbs",
}
UNWANTED = {
    "client": {"asyncio", "logging", "ensemble.pilot", "ensemble.session.transfer", "ensemble.client.doctor"},
    "pilot": {"click", "yaml", "zipfile", "ensemble.batch.slurm"},
    "worker": {
        "asyncio",
        "dataclasses",
        "logging",
        "msgspec",
        "pathlib",
        "shutil",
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
