"""PBS's `qselect -u USER -N NAME`, which lists the jobs that have not finished."""

import getpass

from tests.support.standins import options
from tests.support.standins.qsub import connect


def main(argv):
    spool = connect(["qselect", *argv], 162)
    parser = options.parser("qselect")
    parser.add_argument("-u", required=True)
    parser.add_argument("-N", required=True)
    args = parser.parse_args(argv)
    for variables in (job.read()["env"] for job in spool.live()):
        if (args.u, args.N) == (getpass.getuser(), variables["PBS_JOBNAME"]):
            print(variables["PBS_JOBID"])
    return 0
