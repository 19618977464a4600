"""Defines what the laptop and the host say to each other.

The two may be of different releases. A new field needs a default, and any other change a new `PROTOCOL`.
A *path* is an absolute one of the laptop's, which the host puts behind its root. A *name* is relative.
"""

from typing import Literal

from msgspec import Struct

PROTOCOL = 1
ARGUMENTS = ("--version", "remote-end")
"""These start the host's end. A release that has none prints its version instead."""
GREETING = b"\0ensemble-remote "
"""The host's first bytes, which end what login scripts have printed. The protocol and the version follow, as a line."""


class Message(Struct, tag=True, tag_field="message"):
    pass


class Ping(Message):
    """Shows that the connection is alive."""


class Failure(Message):
    """Ends the host's part, with a message for the user."""

    text: str


class File(Message):
    """Begins a file. Its `Data` and an `End` follow."""

    name: str
    mode: int = 0o666
    modified_ns: int = 0


class Data(Message):
    """Has a part of a file as its payload."""


class End(Message):
    """Ends a file, which must not be used if there is a `problem`."""

    problem: str = ""


class Enter(Message):
    """Is the first request. It gives the path of the current directory, and the variables that go along."""

    directory: str
    environment: dict[str, str]


class Glob(Message):
    """Asks for the `Paths` that a pattern matches among the host's own files."""

    pattern: str
    recursive: bool


class Read(Message):
    """Asks for one of the host's own files."""

    path: str


class Locate(Message):
    """Asks for the `Paths` of the YAML file that an ended session is from: one, or none."""

    session: str


class Paths(Message):
    paths: list[str]


class Offer(Message):
    """Lists what a command needs on the host. The answer is `Wanted`, and those files then follow."""

    versions: dict[str, str]
    """Of the files, by path."""
    defining: list[str]
    """Those of them that describe the run, such as its YAML file. The host's changes to them never stand."""
    directories: list[str]
    scopes: list[str]
    """Files and directories that it names. At and below them, what the laptop has lost must go from the host too."""
    globs: list[tuple[str, str]]
    """Directories with patterns, whose matches on the host are further scopes."""
    outside: list[str]
    """Absolute paths in the workflow, and those from `~`, at which the laptop has a file."""


class Wanted(Message):
    paths: list[str]
    earlier: list[str]
    """What was sent into the scopes before, and is not offered now."""
    absent: list[str]
    """Those of the `outside` paths that the host lacks."""


class Purpose(Struct, frozen=True):
    """Says what a command does with its files, which decides what happens to those that a live session uses."""

    origin: str = ""
    """The path of the workflow's folder."""
    title: str = ""
    incremental: bool = False
    session: str | None = None
    rehearsal: bool = False
    only_plans: bool = False


class Install(Message):
    """Asks the host to put the files in their places. `gone` has those of `Wanted.earlier` that the laptop has lost."""

    gone: list[str]
    purpose: Purpose


class Installed(Message):
    warnings: list[str]
    session: str = ""
    """The session that the command has to be given, if it could not find that by itself."""


class Written(Struct, frozen=True):
    """Describes the option by which a command writes files for the user. The host gives it a place of its own."""

    option: str
    name: str
    """That of the one file; empty if the option takes a directory."""
    shown: str
    """What the command's output is to have before the files' names."""


Size = tuple[int, int]
"""A terminal's columns and rows."""


class Start(Message):
    """Is the last request: it runs a command. `Output` follows, then each file that is `written`, and `Exited`."""

    arguments: list[str]
    program: str
    """How the user starts a command on this host, for the advice that it prints."""
    streams: list[Size | None]
    """Stdout and stderr, or one for both. Each has a size if it is a terminal."""
    input: Literal["none", "whole", "typed"]
    """A `whole` one follows as a file, and the command starts only when that has arrived."""
    outlives: bool
    """Whether the command goes on when the connection is lost."""
    written: Written | None = None


class Output(Message):
    """Has what the command has printed as its payload."""

    stream: int
    """The index in `Start.streams`."""


class Typed(Message):
    """Has some of the user's input as its payload, or nothing at the end of that."""


class Interrupt(Message):
    """Stands for Ctrl-C."""


class Resized(Message):
    streams: list[Size | None]


class Exited(Message):
    status: int


class ListOutputs(Message):
    """Asks what a session has made on the user's side. The answer is `Outputs`."""

    session: str


class Outputs(Message):
    session: str
    folder: str
    """The path that the names start from; empty if that directory stands for none of the laptop's."""
    stamps: dict[str, str]
    """By name, a text that changes whenever the file does."""
    notes: list[str]
    warnings: list[str]
    """These are about what the user should have got, and will not."""


class Compare(Message):
    """Asks for the `Versions` of some outputs."""

    names: list[str]


class Versions(Message):
    versions: dict[str, str]


class Get(Message):
    """Asks for some outputs, in this order."""

    names: list[str]


class Have(Message):
    """Gives the versions of the outputs that are in their places on the laptop now, so that none is sent back."""

    versions: dict[str, str]


class Noted(Message):
    pass
