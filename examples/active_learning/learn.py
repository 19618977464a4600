"""Finds the density at which a Lennard-Jones fluid has a given pressure, in a dozen runs of LAMMPS.

A Gaussian process learns the isotherm. Whenever a run ends, it picks the density of the next, while the others go on.

python learn.py                  here, through mpirun
python learn.py generic.slurm    through sbatch and srun
"""

import sys
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from ensemble import Executor, Task

DECK = Path(__file__).resolve().parent / "in.fluid"
TEMPERATURE, PRESSURE = 2.0, 3.0
DENSITIES = np.linspace(0.2, 0.95, 751)
RUNS, RANKS = 12, 2
MOST_AT_ONCE = 4  # The more runs are under way, the less each choice knows.
NOISE = 0.03  # The relative error of one run's pressure.


def simulation(number, density):
    return Task(
        name=f"md-{number}",
        command="lmp",
        arguments=["-in", DECK, "-var", "T", TEMPERATURE, "-var", "density", density, "-var", "seed", number],
        ranks=RANKS,
        mpi=True,
        results={"pressure": r"^mean pressure (\S+)"},
        metadata={"density": density},
        retries=1,
    )


def predict(known, at):
    """Returns the mean and the deviation of log(pressure / PRESSURE), from pairs of a density and that value."""
    model = GaussianProcessRegressor(4 * RBF(0.5), alpha=NOISE**2, optimizer=None)
    if known:
        densities, values = zip(*known, strict=True)
        model.fit(np.reshape(densities, (-1, 1)), values)
    return np.atleast_1d(*model.predict(np.reshape(at, (-1, 1)), return_std=True))


def next_density(measured, under_way):
    """Returns the density that may well have the wanted pressure, and of which least is known."""
    # Runs that are under way count as if they had given what is expected, which turns the choice away from them.
    expected = list(zip(under_way, predict(measured, under_way)[0], strict=True)) if under_way else []
    mean, deviation = predict(measured + expected, DENSITIES)
    return round(float(DENSITIES[np.argmax(2 * deviation - abs(mean))]), 3)


# pmix is the plugin for a LAMMPS that was built with Open MPI; MPICH needs pmi2.
resource = {"resource": sys.argv[1], "nodes": 1, "walltime": 10, "mpi": "pmix"} if len(sys.argv) > 1 else {}
measured, running, submitted = [], {}, 0
with Executor(**resource) as pool:
    at_once = min(MOST_AT_ONCE, pool.options(ranks=RANKS).slots)
    while running or submitted < RUNS:
        while len(running) < at_once and submitted < RUNS:
            submitted += 1
            density = next_density(measured, list(running.values()))
            running[pool.submit_task(simulation(submitted, density))] = density
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            task, density = future.result(), running.pop(future)
            pressure = task.result_values["pressure"]
            measured.append((density, np.log(pressure / PRESSURE)))
            print(f"{task.name:>5}: density {density:.3f}, pressure {pressure:7.3f}")

answer = DENSITIES[np.argmin(abs(predict(measured, DENSITIES)[0]))]
print(f"At T = {TEMPERATURE}, the pressure is {PRESSURE} at a density of {answer:.3f}")
