"""`flux jobtap load alloc-bypass.so`."""

import errno
import sys

from tests.support.standins.flux import Instance


def load(instance, plugin):
    if plugin != "alloc-bypass.so":
        raise OSError(errno.ENOENT, f"{plugin}: plugin not found")
    if instance.has(f"loaded-{plugin}"):
        raise OSError(errno.EEXIST, f"{plugin} already loaded")
    instance.note(f"loaded-{plugin}")


def main(argv):
    if len(argv) != 2 or argv[0] != "load":
        sys.exit("usage: flux jobtap load PLUGIN")
    try:
        load(Instance.connect(), argv[1])
    except OSError as error:
        sys.exit(f"flux-jobtap: ERROR: {error}")
    return 0
