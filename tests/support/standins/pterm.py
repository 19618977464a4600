"""PRRTE's `pterm`."""

import os
import signal

from tests.support.standins import options
from tests.support.standins.prte import Dvm


def main(argv):
    parser = options.parser("pterm")
    parser.add_argument("--dvm-uri", required=True)
    os.kill(Dvm(parser.parse_args(argv).dvm_uri).pid, signal.SIGTERM)
    return 0
