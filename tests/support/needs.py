import os
import shutil
from importlib.util import find_spec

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


def need_modules(*names):
    if missing := [name for name in names if find_spec(name) is None]:
        unavailable(f"needs {', '.join(missing)}: pip install '.[test-ml]'")
