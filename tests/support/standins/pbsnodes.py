"""PBS's `pbsnodes -l`, which lists the nodes that are down or offline."""

import sys

from tests.support.standins.qsub import connect


def main(argv):
    spool = connect(["pbsnodes", *argv], 1)
    if argv != ["-l"]:
        sys.exit("usage: pbsnodes -l")
    for file in sorted(spool.directory.glob("offline-*")):
        print(f"{file.name.removeprefix('offline-'):20} offline {file.read_text()}")
    return 0
