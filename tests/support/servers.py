"""Real servers for the mirrors: each in a directory of its own, and with every port on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from itertools import count
from pathlib import Path
from urllib.parse import quote

import psutil

from tests.support.needs import need, unavailable
from tests.support.waiting import wait_for

HOST = "127.0.0.1"
USER = "mirror"
MARK = "s3cr3t"
"""A part of every password that no encoding changes."""
PASSWORD = f"{MARK}@a:b $x+%zz[ü]'\\"
"""As awkward as one can be that is written into a URL without percent-encoding."""
EXCHANGE = "ensemble"

_numbers = count()


def library(name):
    try:
        return __import__(name)
    except ImportError:
        return unavailable(f"needs the Python package {name}")


def free_ports(number):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(number)]
        return [each.getsockname()[1] for each in held]


class Server:
    def __init__(self, directory):
        self.directory = directory
        self.process = None

    def spawn(self, argv, **variables):
        with (self.directory / "output").open("ab") as output:
            return subprocess.Popen(
                [str(word) for word in argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.directory,
                env={"PATH": os.environ["PATH"], "HOME": str(self.directory), "LANG": "C.UTF-8", **variables},
                start_new_session=True,
            )

    def wait(self):
        def is_ready():
            assert self.process.poll() is None, (self.directory / "output").read_text()[-3000:]
            return self.answers()

        wait_for(is_ready, f"{type(self).__name__} to start", 150)

    def listeners(self, *others):
        family = [psutil.Process(each.pid) for each in (self.process, *others)]
        family += family[0].children(recursive=True)
        sockets = (each for process in family for each in process.net_connections())
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}

    def freeze(self):
        os.killpg(self.process.pid, signal.SIGSTOP)

    def kill(self):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            wait_for(self._port_is_free, "the server's port to close")

    def _port_is_free(self):
        with contextlib.suppress(OSError), socket.create_server((HOST, self.port)):
            return True
        return False


class Rabbit(Server):
    # The one on PATH changes to the system's user, log directory and settings.
    PROGRAM = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")

    def __init__(self, directory):
        super().__init__(directory)
        self.pika = library("pika")
        if not self.PROGRAM.exists():
            unavailable("needs Debian's rabbitmq-server")
        self.port, self._distribution, self._names = free_ports(3)
        everything = {"configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "vhosts": [{"name": "/"}, {"name": "other"}],
            "users": [{"name": name, "password": PASSWORD, "tags": ""} for name in (USER, "writer")],
            "permissions": [
                {"user": USER, "vhost": "/", **everything},
                {"user": USER, "vhost": "other", **everything},
                {"user": "writer", "vhost": "/", "configure": "^$", "write": "^ensemble$", "read": "^$"},
            ],
        }
        (directory / "definitions.json").write_text(json.dumps(definitions))
        (directory / "plugins").write_text("[].\n")
        (directory / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {HOST}:{self.port}\nload_definitions = {directory}/definitions.json\n"
        )
        # Left to itself, Erlang starts this as a daemon that listens everywhere and never ends.
        self.epmd = self.spawn(["epmd", "-address", HOST, "-port", self._names])

    def start(self):
        self.process = self.spawn(
            [self.PROGRAM],
            ERL_EPMD_ADDRESS=HOST,
            ERL_EPMD_PORT=str(self._names),
            ERL_AFLAGS="-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+sbwt none +sbwtdcpu none +sbwtdio none",
            RABBITMQ_NODENAME="mirror@localhost",
            RABBITMQ_DIST_PORT=str(self._distribution),
            RABBITMQ_CONF_ENV_FILE=str(self.directory / "none"),
            RABBITMQ_CONFIG_FILE=str(self.directory / "rabbitmq.conf"),
            RABBITMQ_ADVANCED_CONFIG_FILE=str(self.directory / "none.config"),
            RABBITMQ_ENABLED_PLUGINS_FILE=str(self.directory / "plugins"),
            RABBITMQ_MNESIA_BASE=str(self.directory / "data"),
            RABBITMQ_LOG_BASE=str(self.directory / "log"),
        )

    def bind_at_start(self, queue):
        """So that no test rests on a killed server having written a binding of a moment ago."""
        file = self.directory / "definitions.json"
        binding = {"vhost": "/", "source": EXCHANGE, "routing_key": "#", "arguments": {}}
        binding |= {"destination": queue.name, "destination_type": "queue"}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"bindings": [binding]}))

    def close(self):
        self.kill()
        self.epmd.kill()
        self.epmd.wait()

    def url(self, vhost="%2F", password=None, user=USER):
        return f"amqp://{user}:{password or quote(PASSWORD, safe='')}@{HOST}:{self.port}/{vhost}"

    @contextlib.contextmanager
    def channel(self, vhost="%2F"):
        with self.pika.BlockingConnection(self.pika.URLParameters(self.url(vhost))) as connection:
            yield connection.channel()

    def answers(self):
        with contextlib.suppress(self.pika.exceptions.AMQPError, OSError), self.channel():
            return True
        return False


class Queue:
    """A consumer's durable queue."""

    def __init__(self, rabbit, pattern="#", vhost="%2F", arguments=None):
        self._rabbit, self._vhost, self.name = rabbit, vhost, f"queue-{next(_numbers)}"
        self.messages = []
        """Each is a routing key, the properties and the event."""
        with rabbit.channel(vhost) as channel:
            channel.exchange_declare(EXCHANGE, "topic", durable=True)
            channel.queue_declare(self.name, durable=True, arguments=arguments)
            channel.queue_bind(self.name, EXCHANGE, pattern)

    def events(self):
        """All that has arrived so far, repeats included."""
        with self._rabbit.channel(self._vhost) as channel:
            while (found := channel.basic_get(self.name, auto_ack=True))[0]:
                self.messages.append((found[0].routing_key, found[1], json.loads(found[2])))
        return [event for _, _, event in self.messages]

    def distinct(self):
        return list({event["id"]: event for event in self.events()}.values())

    def delete(self):
        with self._rabbit.channel(self._vhost) as channel:
            channel.queue_delete(self.name)


class Mongo(Server):
    def __init__(self, directory):
        super().__init__(directory)
        self.pymongo = library("pymongo")
        need("mongod")
        (self.port,) = free_ports(1)
        self.client = self.pymongo.MongoClient(self.url("admin"))

    def start(self):
        place = ("--dbpath", self.directory, "--bind_ip", HOST, "--port", self.port, "--nounixsocket")
        self.process = self.spawn(["mongod", *place, "--auth", "--wiredTigerCacheSizeGB", "0.25"])

    def add_user(self):
        with self.pymongo.MongoClient(HOST, self.port) as client:
            client.admin.command("createUser", USER, pwd=PASSWORD, roles=["root"])

    def close(self):
        self.client.close()
        self.kill()

    def url(self, database, password=None):
        login = f"{USER}:{password or quote(PASSWORD, safe='')}"
        return f"mongodb://{login}@{HOST}:{self.port}/{database}?authSource=admin"

    def new_database(self):
        return self.client[f"lab{next(_numbers)}"]

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection((HOST, self.port), 1):
            return True
        return False
