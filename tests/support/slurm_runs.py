"""Helps with runs on the real Slurm: inside a job, behind a site's wrapper, and with tasks that open GPUs."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from tests.support import product


def in_a_job(slurm, options, document):
    command = shlex.join([*product.COMMAND, "run", product.write(document)])
    job = slurm.output(
        "sbatch", "--parsable", *options, "-o", "job.out", "--wrap", f"{command}; echo $? >status"
    )
    return job.strip(), int(product.wait_for_file("status"))


def wrap(monkeypatch, program, text):
    """Puts a site's script in front of a Slurm command. In `text`, `real` is that command."""
    wrapper = Path("site", program).absolute()
    wrapper.parent.mkdir(exist_ok=True)
    wrapper.write_text(f'#!/bin/bash\nreal() {{ {shutil.which(program)} "$@"; }}\n{text}\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")


# As CUDA does, it counts only the devices that it may open. The bed's have no driver, and so give ENXIO.
OPEN = """\
import errno, os, sys
def is_open(path):
    try:
        open(path).close()
    except OSError as error:
        return error.errno == errno.ENXIO
devices = [n for n in range(4) if is_open(f"{sys.argv[1]}/run/gpu{n}")]
chosen = [devices[int(k)] for k in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
print(os.environ["ENSEMBLE_RANK"], os.uname().nodename, *chosen)
"""


def sweep(bed, singles=8, ranks=2):
    """Tasks that workers start with and without a wrapper, and one across two nodes."""
    command = shlex.join(
        [sys.executable, "-S", str(Path(product.write(OPEN, "open.py")).absolute()), str(bed.directory)]
    )
    task = {"command": command, "gpus_per_rank": 1}
    across = [task | {"ranks": ranks, "ranks_per_node": ranks // 2}] if ranks else []
    return [*across, *[task, task | {"pre_exec": ["true"]}] * (singles // 2)]


def opened():
    """Returns the GPUs that were used, after checking that each rank has opened the one in the plan."""
    used = set()
    for task in product.inspect()["tasks"]:
        planned = [f"{rank['rank']} {rank['node']} {rank['gpus'][0]}" for rank in task["ranks"]]
        assert sorted(product.output(task).splitlines()) == planned
        used |= {gpu for rank in task["ranks"] for gpu in rank["gpus"]}
    return used
