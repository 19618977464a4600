"""`remote_shell HOST WORD...` plays ssh for a real mpirun: the command gets none of the caller's variables."""

import os
import shutil
import sys
from pathlib import Path


def main(argv):
    host, *words = argv
    if Path(os.environ["STANDIN_SPOOL"], f"crashed-{host.split('.')[0]}").exists():
        print(f"ssh: connect to host {host} port 22: No route to host", file=sys.stderr)
        return 255
    script = f"hostname {host.split('.')[0]}; {' '.join(words)}"
    return os.execve(
        shutil.which("unshare"), ["unshare", "--uts", "/bin/sh", "-c", script], {"PATH": "/usr/bin:/bin"}
    )
