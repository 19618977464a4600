"""PBS's `qdel ID`."""

import sys

from tests.standins.qstat import find
from tests.standins.qsub import UNREACHABLE
from tests.standins.spool import Spool


def main(argv):
    spool = Spool.connect(["qdel", *argv], UNREACHABLE)
    if len(argv) != 1:
        sys.exit("usage: qdel job_identifier")
    find(spool, "qdel", argv[0]).ask("cancel")
    return 0
