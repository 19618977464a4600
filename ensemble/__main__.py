"""Starts the `ensemble` command, which is also `python -m ensemble`."""

import gc
import os
import sys
from collections.abc import Sequence

_ENOUGH_BYTES = 16384


def main() -> None:
    gc.disable()  # Imports make no garbage. The command line turns it on again.
    if _looks_like_a_local_run(sys.argv[1:]):
        from ensemble import standby

        with standby.kept():
            _run_the_command_line()
    else:
        _run_the_command_line()


def _run_the_command_line() -> None:
    from ensemble import cli

    cli.main()


def _looks_like_a_local_run(arguments: Sequence[str]) -> bool:
    """Guesses that the command will wait for a job on this computer. A wrong guess costs only time.

    The parsers that would know for sure take as long to load as the pilot does.
    """
    if list(arguments[:1]) != ["run"] or {"--detach", "--help", "-h"}.intersection(arguments):
        return False
    text = os.fsencode(" ".join(arguments))
    for name in filter(os.path.isfile, arguments):
        try:
            with open(name, "rb") as stream:
                text += stream.read(_ENOUGH_BYTES)
        except OSError:
            return False
    return b"local.localhost" in text or b"resource" not in text


if __name__ == "__main__":
    main()
