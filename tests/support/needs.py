import os
import shutil

import pytest


def unavailable(reason):
    """Skips on a user's machine. In CI nothing may be missing."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need(*programs, root=False):
    if missing := [program for program in programs if not shutil.which(program)]:
        unavailable(f"needs {', '.join(missing)} on PATH")
    if root and os.geteuid() != 0:
        unavailable("the Slurm test bed needs root")
