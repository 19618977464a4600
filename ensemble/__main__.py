"""Starts the `ensemble` command, which is also `python -m ensemble`."""

import gc
import os
import sys
from collections.abc import Sequence

_ENOUGH_BYTES = 16384


def main() -> None:
    gc.disable()  # Imports make no garbage. The command line turns it on again.
    if sys.argv[1:] == ["--version", "remote-end"]:  # See `client/remote/messages.py`.
        from ensemble.client.remote.host import serving

        gc.enable()
        serving.main()
        return
    if sys.argv[1:2] != ["run"]:
        from ensemble import cli

        cli.main()
    from ensemble import standby

    with standby.kept(_looks_like_a_local_run(sys.argv[2:])):
        from ensemble import cli

        status = cli.run_command_line()
    os._exit(
        status
    )  # No code of the user's is in this process, and freeing all of ours would only take time.


def _looks_like_a_local_run(arguments: Sequence[str]) -> bool:
    """Guesses that `ensemble run` will wait for a job on this computer. A wrong guess costs only time.

    The parsers that would know for sure take as long to load as the pilot does.
    """
    if {"--detach", "--help", "-h"}.intersection(arguments):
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
