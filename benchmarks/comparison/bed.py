"""Runs a benchmark that starts a test bed. However the benchmark ends, the bed's daemons end with it."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from comparison.contender import Failure, output_of
from comparison.sealed import plain_environment, read_timing, seal

SLURM_TESTBED = Path(__file__).resolve().parents[2] / "tests" / "testbed" / "slurm-testbed"


def start_slurm(directory: Path, nodes: int) -> None:
    """Starts the Slurm test bed, and points this process's Slurm commands at it."""
    output_of(SLURM_TESTBED, "up", directory, str(nodes))
    exports = shlex.split(output_of(SLURM_TESTBED, "env", directory))
    os.environ.update(word.split("=", 1) for word in exports if "=" in word)


def run_sealed(script: str, inside: Path | None, benchmark: Callable[[], int]) -> int:
    """Starts `script` again, sealed and with `--inside DIRECTORY`, and there calls `benchmark`."""
    if inside:
        try:
            return benchmark()
        except Failure as failure:
            sys.exit(f"error: {failure}")
    directory = Path(tempfile.mkdtemp(prefix="bed-"))
    result = directory / "timing.json"
    argv = [sys.executable, script, *sys.argv[1:], "--inside", str(directory)]
    subprocess.run(seal(argv, result), env=plain_environment(directory), check=False)
    timing = read_timing(result)
    if timing is None or timing.status != 0:
        print(f"The runs' files and the bed's logs are in {directory}", file=sys.stderr)
        return 1
    shutil.rmtree(directory)
    return 0
