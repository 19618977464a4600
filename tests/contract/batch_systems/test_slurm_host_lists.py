"""Ensemble expands a host list as the real Slurm does."""

import re
import shutil
import subprocess

from hypothesis import given, settings

from ensemble.batch.hostlist import expand
from tests.support.host_lists import host_lists


def test_slurm_reads_such_lists_alike(slurm):
    @settings(max_examples=40)
    # Older Slurm takes no text after the last bracket.
    @given(host_lists().filter(lambda case: not re.search(r"\][\w.-]+(,|$)", case[0])))
    def compare(case):
        argv = [shutil.which("scontrol"), "show", "hostnames", case[0]]
        assert (
            expand(case[0]) == subprocess.run(argv, capture_output=True, text=True, check=True).stdout.split()
        )

    compare()
