"""`flux pkill name:PATTERN` cancels the jobs of this instance whose names match."""

import os
import re
import signal
import time
from contextlib import suppress

from tests.support.standins import options
from tests.support.standins.flux import Instance


def main(argv):
    parser = options.parser("flux pkill")
    parser.add_argument("-w", "--wait", action="store_true")
    parser.add_argument("--max-entries", type=options.positive, default=1000)
    args = parser.parse_args(argv)
    if len(args.command) != 1:
        parser.error("give one pattern")
    canceled = []
    for record in list(Instance.connect().jobs.iterdir())[: args.max_entries]:
        with suppress(FileNotFoundError, ProcessLookupError):
            if re.search(args.command[0].removeprefix("name:"), record.read_text()):
                os.kill(int(record.name), signal.SIGTERM)
                canceled.append(record)
    while args.wait and any(record.exists() for record in canceled):
        time.sleep(0.02)
    return 0 if canceled else 1
