"""Builds runs for the sites' machine files, and reads what their ranks report."""

import os
from pathlib import Path

from resource_configs.idlist import parse_ids
from tests.support import product
from tests.support.standins.sites import PROJECT

_FIELDS = (
    "rank=$ENSEMBLE_RANK host=$(hostname) cpus=$ENSEMBLE_CPUS gpus=$ENSEMBLE_GPUS bound=$STANDIN_CPUS "
    "set=$JSM_GPU_ASSIGNMENTS cuda=$CUDA_VISIBLE_DEVICES rocr=$ROCR_VISIBLE_DEVICES ze=$ZE_AFFINITY_MASK "
    "hierarchy=$ZE_FLAT_DEVICE_HIERARCHY threads=$OMP_NUM_THREADS places=$OMP_PLACES "
    "open=$(grep Cpus_allowed_list /proc/self/status | cut -f2)"
)


def resource(machine, **more):
    return {"resource": machine, "project": PROJECT, "walltime": 30, **more}


def program(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return str(path)


def reporter(name="report", together=1):
    """A program that says what its rank sees, and ends once `together` ranks have done so."""
    os.mkdir("arrived")
    return program(name, f'echo "{_FIELDS}"\n{meeting(together)}')


def meeting(size):
    """Shell text that fails unless `size` ranks get to it within 40 s."""
    return (
        f"cd {Path.cwd()}/arrived && : >$RP_TASK_ID.$ENSEMBLE_RANK\n"
        f"until set -- *; (($# >= {size})); do ((SECONDS < 40)) || exit 1; sleep 0.1; done"
    )


def reports(task):
    """In the order of the ranks, whose nodes, CPUs and GPUs must be those that `inspect` shows."""
    lines = [dict(word.split("=", 1) for word in line.split()) for line in product.output(task).splitlines()]
    lines.sort(key=lambda line: int(line["rank"]))
    assert [(line["host"], ids(line["cpus"]), ids(line["gpus"])) for line in lines] == [
        (rank["node"].split(".")[0], rank["cpus"], rank["gpus"]) for rank in task["ranks"]
    ]
    return lines


def ids(text):
    return list(parse_ids(text))


def launch_file(task, ending):
    return Path(task["sandbox"], f"{task['uid']}.{ending}").read_text()


def job_script():
    (script,) = Path("sessions").glob("*/job.sh")
    return script.read_text()
