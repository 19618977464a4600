"""Stands in for a command while it runs on the host: its output, its input, Ctrl-C, and the files that it writes."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ensemble.client.remote import messages
from ensemble.client.remote.channel import CHUNK_BYTES, Channel, ConnectionLost
from ensemble.client.remote.laptop.connection import Connection

_MOST_INTERRUPTS = 2
"""A command takes the first as a request to end, and the second as one to hurry."""


class Command(NamedTuple):
    arguments: list[str]
    outlives: bool
    input: bytes | None = None
    asks: bool = False
    """Whether it reads what the user types."""
    written: messages.Written | None = None


def run(connection: Connection, command: Command) -> tuple[int, dict[str, bytes]]:
    """Runs a command on the host. Returns its exit status, and the files that it has written for the user, by name."""
    channel, descriptors = connection.channel, _descriptors()
    start = messages.Start(
        arguments=command.arguments,
        program=connection.program,
        streams=_sizes(descriptors),
        input="whole" if command.input is not None else "typed" if command.asks else "none",
        outlives=command.outlives,
        written=command.written,
    )
    channel.send(start)
    if command.input is not None:
        channel.send_bytes("stdin", command.input)
    elif command.asks:
        threading.Thread(target=_pass_input_on, args=(channel,), daemon=True).start()
    written: dict[str, bytes] = {}
    with _signals_passed_on(channel, descriptors):
        while True:
            message, payload = channel.receive()
            if isinstance(message, messages.Exited):
                return message.status, written
            if isinstance(message, messages.File):
                if not channel.receive_content((content := io.BytesIO()).write):
                    written[message.name] = content.getvalue()
            elif isinstance(message, messages.Output) and message.stream == 0:
                sys.stdout.buffer.write(payload)
                sys.stdout.flush()
            elif isinstance(message, messages.Output):
                with contextlib.suppress(
                    OSError, AttributeError
                ):  # A run goes on when nobody can read about it.
                    sys.stderr.buffer.write(payload)
                    sys.stderr.flush()
            else:
                raise ConnectionLost("the host has sent a message out of turn")


def _descriptors() -> tuple[int, ...]:
    """Returns stdout and stderr, or only the first if they lead to one place, where their order matters."""
    with contextlib.suppress(OSError):
        if os.path.sameopenfile(1, 2):
            return (1,)
    return 1, 2


def _sizes(descriptors: tuple[int, ...]) -> list[messages.Size | None]:
    sizes = (os.get_terminal_size(each) if os.isatty(each) else None for each in descriptors)
    return [size and (size.columns, size.lines) for size in sizes]


def _pass_input_on(channel: Channel) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, CHUNK_BYTES):
            channel.send_if_possible(messages.Typed(), data)
            if b"\n" in data:  # A question takes one line. What the user types next is for the shell.
                break
    channel.send_if_possible(messages.Typed())


@contextlib.contextmanager
def _signals_passed_on(channel: Channel, descriptors: tuple[int, ...]) -> Iterator[None]:
    interrupts = 0

    def send(message: messages.Message) -> None:
        # Not in the handler, which may have cut into a send of this very thread.
        threading.Thread(target=channel.send_if_possible, args=(message,), daemon=True).start()

    def interrupt(number: int, frame: object) -> None:
        nonlocal interrupts
        if (interrupts := interrupts + 1) > _MOST_INTERRUPTS:
            raise KeyboardInterrupt
        send(messages.Interrupt())

    handlers: dict[int, Callable[[int, object], None]] = {
        signal.SIGWINCH: lambda number, frame: send(messages.Resized(_sizes(descriptors)))
    }
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        handlers[signal.SIGINT] = interrupt
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
