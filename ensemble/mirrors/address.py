"""Reads the servers' URLs from the environment, checks them, and keeps them out of every message."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from importlib import import_module
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus, unquote_to_bytes

from ensemble.exceptions import Refused
from ensemble.mirrors.sink import Sink
from ensemble.text import printable, shorten
from resource_configs.regexes import regex


class ServerKind(NamedTuple):
    """Describes one kind of server that a session can be mirrored to."""

    name: str
    """The name of its pip extra, and of its module in this package."""
    title: str
    library: str
    schemes: tuple[str, ...]
    example: str

    @property
    def variable(self) -> str:
        return f"ENSEMBLE_{self.name.upper()}_URL"

    def sink(self) -> type[Sink]:
        """Imports and returns the class that writes to such a server. Refuses if its library is missing."""
        try:
            import_module(self.library)
        except ImportError:
            raise Refused(
                f"{self.variable} is set, and its mirror needs {self.library}. "
                f"Run `pip install {self.library}`, or unset the variable."
            ) from None
        found: type[Sink] = import_module(f"{__package__}.{self.name}").Mirror
        return found

    def refusal(self, problem: str) -> Refused:
        return Refused(f"{self.variable}: {problem}. The form is {self.example}")


KINDS = {
    kind.name: kind
    for kind in (
        ServerKind("rabbitmq", "RabbitMQ", "pika", ("amqp", "amqps"), "amqp://USER:PASSWORD@HOST:5672/VHOST"),
        ServerKind(
            "mongodb",
            "MongoDB",
            "pymongo",
            ("mongodb", "mongodb+srv"),
            "mongodb://USER:PASSWORD@HOST:27017/DATABASE",
        ),
    )
}

_HOST = regex(r"(\[[0-9A-Fa-f:.]+\]|[\w.%-]+)(:(?P<port>[0-9]{1,5}))?")
_SECRET_OPTION = regex(r"pass|secret|token|properties|ssl_options", re.IGNORECASE)


@dataclass(frozen=True)
class Address:
    """Holds the parts of a server's URL. Those that may hold secrets are left out of its `repr`."""

    kind: ServerKind
    scheme: str
    hosts: str
    path: str
    """The virtual host or the database, still percent-encoded."""
    login: str = field(repr=False)
    """`USER:PASSWORD` as it was written."""
    options: tuple[str, ...] = field(repr=False)

    @property
    def url(self) -> str:
        """Returns the URL with its password, for the client library alone.

        pika and pymongo read a login alike only if all of it is percent-encoded.
        """
        parts = (quote(unquote_to_bytes(part), safe="") for part in self.login.split(":", 1))
        login = f"{':'.join(parts)}@" if self.login else ""
        query = f"?{'&'.join(self.options)}" if self.options else ""
        return f"{self.scheme}://{login}{self.hosts}/{self.path}{query}"

    @property
    def label(self) -> str:
        return f"{self.kind.title} at {self.hosts}"

    @property
    def key(self) -> str:
        """Returns a name for the destination that is the same whoever logs in.

        A hash of the password could be cracked.
        """
        place = f"{self.hosts.lower()}/{unquote(self.path)}"
        return f"{self.kind.name}-{sha256(place.encode()).hexdigest()[:12]}"

    def explain(self, error: BaseException, text: str) -> str:
        """Returns an error's `text` as one line that is safe to show.

        A text with a secret in it is dropped whole: the gaps would give a short one away.
        """
        written = [self.login.partition(":")[2]]
        for name, _, value in (option.partition("=") for option in self.options):
            if _SECRET_OPTION.search(name):
                written += [value, *re.findall(r"(?:password|TOKEN)\W+([^'\",]+)", unquote_plus(value))]
        plain = {form(secret) for secret in written for form in (str, unquote, unquote_plus) if secret}
        forms = {
            form for s in plain for form in (s, quote(s, safe=""), repr(s)[1:-1], repr(s.encode())[2:-1])
        }
        if not text.strip() or any(form in text for form in forms):
            return type(error).__name__
        return shorten(printable(" ".join(text.split())), 200).rstrip(".")


def parse(kind: ServerKind, url: str) -> Address:
    """Splits a URL into an `Address`.

    No refusal quotes the URL: in one that is malformed, any part may be the password.
    """
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in kind.schemes:
        raise kind.refusal(f"it must begin with {' or '.join(f'{each}://' for each in kind.schemes)}")
    if not rest.isprintable():
        raise kind.refusal("it has a control character, or bytes that are not UTF-8; percent-encode them")
    authority = re.split(r"[/?#]", rest)[0]
    tail = rest[len(authority) :]
    # A guess at which @ ends the password could send a part of it to a name server, as the host.
    if "@" in tail or "#" in tail:
        raise kind.refusal(
            "it is not clear where the password ends. Write / as %2F, ? as %3F and # as %23 in the "
            "password, and @ as %40 after the host"
        )
    login, _, hosts = authority.rpartition("@")
    for host in hosts.split(",") if scheme.lower() == "mongodb" else [hosts]:
        if not (found := _HOST.fullmatch(host)) or not 0 < int(found["port"] or 1) < 65536:
            raise kind.refusal("its host or its port is missing or malformed")
    path, _, query = tail.partition("?")
    if "/" in path[1:]:
        raise kind.refusal("it has a second / after the host; write that as %2F")
    return Address(kind, scheme.lower(), hosts, path[1:], login, tuple(filter(None, query.split("&"))))


def from_environment() -> list[Address]:
    """Returns the addresses of the mirrors that are switched on.

    Raises `Refused` for one that could never work. Asks no server.
    """
    wanted = ((kind, os.environ.get(kind.variable, "")) for kind in KINDS.values())
    addresses = [parse(kind, url) for kind, url in wanted if url.strip()]
    for address in addresses:
        _check(address)
    return addresses


def _check(address: Address) -> None:
    """Refuses a URL that the client library rejects, and names the option at fault if it can."""
    kind, sink = address.kind, address.kind.sink()

    def accepts(options: Sequence[str]) -> bool:
        # The libraries' errors and warnings quote the URL, so all that is taken from them is yes or no.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                sink.check(replace(address, options=tuple(options)).url)
            except Exception:
                return False
        return True

    if accepts(address.options):
        return
    if not accepts(()):
        raise kind.refusal(f"{kind.library} does not accept its user, host or path")
    for option in address.options:
        if (name := re.match(r"(\w+)=", option)) and accepts([o for o in address.options if o != option]):
            raise kind.refusal(f"{kind.library} does not accept the option {name[1]}, or its value")
    raise kind.refusal(f"{kind.library} does not accept the options after the ?")
