"""`flux NAME ...` calls `main(argv)` in the module `flux_NAME`. Also here: what those share, the instance."""

import json
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path


def main(argv):
    module = f"tests.support.standins.flux_{argv[0]}" if argv and argv[0].isalpha() else None
    if not (module and find_spec(module)):
        sys.exit(f"flux: `{' '.join(argv[:1])}' is not a flux command.  See 'flux --help'")
    return import_module(module).main(argv[1:])


class Instance:
    """A directory. The instance runs for as long as the file that plays its first socket exists."""

    def __init__(self, directory, rank=0):
        self.directory, self.rank = Path(directory), rank
        self.socket = self.directory / "local-0"
        self.jobs = self.directory / "jobs"
        self.uri = self.uri_of(0)

    @classmethod
    def create(cls, directory, nodes, broker=None, added_brokers=0):
        """`broker` is the id of a process whose end also ends the instance. Added brokers are on the first node."""
        instance = cls(directory)
        instance.jobs.mkdir(parents=True)
        hosts = [os.uname().nodename, *nodes[:1] * added_brokers, *nodes[1:]]
        ranks = [0, *range(1 + added_brokers, len(hosts))]
        state = {"nodes": list(zip(ranks, nodes, strict=True)), "hosts": hosts, "broker": broker}
        instance.socket.write_text(json.dumps(state))
        return instance

    @classmethod
    def connect(cls):
        """The instance of `FLUX_URI`. Only on a broker's own host does its `local://` form work."""
        scheme, _, rest = os.environ.get("FLUX_URI", "").partition("://")
        host, slash, path = rest.partition("/")
        socket = Path(slash + path)
        instance = cls(socket.parent, int(socket.name.partition("local-")[2] or 0))
        if scheme in ("local", "ssh") and instance.is_running():
            reached = host if scheme == "ssh" else os.uname().nodename
            if reached == instance.hosts[instance.rank]:
                return instance
        sys.exit("flux: ERROR: Unable to connect to Flux: broker socket was not found")

    @property
    def hosts(self):
        """The host name of each broker."""
        return [host.split(".")[0] for host in self._state()["hosts"]]

    @property
    def nodes(self):
        """By rank, the brokers that have resources."""
        return {rank: node.split(".")[0] for rank, node in self._state()["nodes"]}

    def uri_of(self, rank):
        return f"local://{self.directory}/local-{rank}"

    def has(self, fact):
        """Such as `drained-cn2` or `loaded-alloc-bypass.so`."""
        return (self.directory / fact).exists()

    def note(self, fact):
        (self.directory / fact).touch()

    def is_running(self):
        try:
            if broker := self._state()["broker"]:
                os.kill(broker, 0)
        except OSError:
            return False
        return True

    def _state(self):
        return json.loads(self.socket.read_text())


def has_crashed(node):
    return Path(os.environ.get("STANDIN_SPOOL", "/nowhere"), f"crashed-{node}").exists()
