"""Two six-rank GPU tasks, written as for EnTK in 2020.

Their pre_exec would put every rank on GPU 0. Ensemble gives each its own, and says so.

python two_solvers.py                  here, with 12 pretended GPUs
python two_solvers.py generic.slurm    on a Slurm cluster
"""

import shlex
import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

HERE = Path(__file__).resolve().parent

stage = Stage()
for number in (1, 2):
    task = Task()
    task.name = f"solver-{number}"
    task.pre_exec = [
        f"cd {shlex.quote(str(HERE))}",
        "export CUDA_VISIBLE_DEVICES=0",
        "export OMP_NUM_THREADS=1",
    ]
    task.executable = ["./bin/solver"]
    task.cpu_reqs = {"processes": 6, "process_type": "MPI", "threads_per_process": 4, "thread_type": "OpenMP"}
    task.gpu_reqs = {"processes": 1, "process_type": None, "threads_per_process": 1, "thread_type": "CUDA"}
    stage.add_tasks(task)

pipeline = Pipeline()
pipeline.add_stages(stage)

manager = AppManager()
resource = sys.argv[1] if len(sys.argv) > 1 else "local.localhost"
manager.resource_desc = {"resource": resource, "walltime": 10, "cpus": 48, "gpus": 12, "schema": "local"}
manager.workflow = [pipeline]
manager.run()

for task in sorted(stage.tasks, key=lambda task: task.name):
    for line in sorted(Path(task.path, f"{task.uid}.out").read_text().splitlines()):
        print(task.name, line)
