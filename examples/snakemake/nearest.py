"""Writes the mean distance from an atom to its nearest neighbour. It computes on the rule's GPU if CuPy is there."""

import os
from pathlib import Path

try:
    import cupy as arrays
except ImportError:
    import numpy as arrays

job = snakemake  # noqa: F821  Snakemake defines it.
lines = Path(job.input[0]).read_text().splitlines()
edge = float(lines[5].split()[1])
atoms = arrays.array([[float(word) for word in line.split()] for line in lines[9:]])
apart = atoms[:, None] - atoms
apart -= edge * arrays.rint(apart / edge)
nearest = arrays.sort(arrays.linalg.norm(apart, axis=2), axis=1)[:, 1]
gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
Path(job.output[0]).write_text(f"{float(nearest.mean()):.3f} with {arrays.__name__}, given GPU {gpu}\n")
