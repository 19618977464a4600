import sys
from importlib.util import find_spec

import pytest

from tests.support.snakemake_runs import snakemake_is_there

__all__ = ["snakemake_is_there"]

# These import Snakemake. Without it, the others say so.
if sys.version_info < (3, 11) or not find_spec("snakemake_interface_executor_plugins"):
    collect_ignore = ["test_interface_suite.py", "test_demands.py"]


@pytest.fixture(autouse=True)
def _snakemake(snakemake_is_there):
    pass
