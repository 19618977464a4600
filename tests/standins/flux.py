"""`flux NAME ...` calls `main(argv)` in the module `flux_NAME`. Also here: what those share, the instance."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def main(argv):
    module = f"tests.standins.flux_{argv[0]}" if argv and argv[0].isalpha() else None
    if not (module and find_spec(module)):
        sys.exit(f"flux: `{' '.join(argv[:1])}' is not a flux command.  See 'flux --help'")
    return import_module(module).main(argv[1:])


class Instance:
    """A directory. The instance runs for as long as the file that plays its socket exists."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.socket = self.directory / "local-0"
        self.jobs = self.directory / "jobs"
        self.uri = f"local://{self.socket}"

    @classmethod
    def create(cls, directory, nodes, broker=None):
        """`broker` is the id of a process whose end also ends the instance."""
        instance = cls(directory)
        instance.jobs.mkdir(parents=True)
        instance.socket.write_text(
            json.dumps({"nodes": nodes, "host": os.uname().nodename, "broker": broker})
        )
        return instance

    @classmethod
    def connect(cls):
        """The instance of `FLUX_URI`. Only on the first broker's host does its `local://` form work."""
        scheme, _, rest = os.environ.get("FLUX_URI", "").partition("://")
        host, slash, path = rest.partition("/")
        instance = cls(Path(slash + path).parent)
        if scheme in ("local", "ssh") and instance.is_running():
            reached = host if scheme == "ssh" else os.uname().nodename
            if reached == instance._state()["host"]:
                return instance
        sys.exit("flux: ERROR: Unable to connect to Flux: broker socket was not found")

    @property
    def nodes(self):
        return self._state()["nodes"]

    def is_running(self):
        try:
            if broker := self._state()["broker"]:
                os.kill(broker, 0)
        except OSError:
            return False
        return True

    def _state(self):
        return json.loads(self.socket.read_text())
