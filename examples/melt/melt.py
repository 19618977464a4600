"""Melts a Lennard-Jones crystal at several temperatures with LAMMPS, then tabulates the energies.

python melt.py                  here, through mpirun
python melt.py generic.slurm    through sbatch and srun
"""

import sys
from pathlib import Path

from ensemble import AppManager, Pipeline, Stage, Task

HERE = Path(__file__).resolve().parent
TEMPERATURES = (0.5, 1.5, 3.0)

melts = [
    Task(
        name=f"T={temperature}",
        executable="lmp",
        arguments=["-in", HERE / "in.melt", "-var", "T", temperature],
        ranks=2,
        mpi=True,
        sandbox=f"melt-{temperature}",
    )
    for temperature in TEMPERATURES
]
table = Task(
    name="table",
    executable=sys.executable,
    arguments=[HERE / "analyse.py", *(f"$SHARED/{melt.sandbox}/energy.txt" for melt in melts)],
    stdout="energies.txt",
)

manager = AppManager(on_failure="abort")
if len(sys.argv) > 1:
    # pmix is the plugin for a LAMMPS that was built with Open MPI; MPICH needs pmi2.
    manager.resource_desc = {"resource": sys.argv[1], "nodes": 1, "walltime": 10, "mpi": "pmix"}
else:
    manager.resource_desc = {"resource": "local.localhost", "cpus": 2}
manager.workflow = [Pipeline(name="melt", stages=[Stage("simulate", melts), Stage("analyse", table)])]
manager.run()
print(Path(table.path, "energies.txt").read_text(), end="")
