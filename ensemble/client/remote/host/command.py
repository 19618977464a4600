"""Runs the user's command on the host, in a process of its own, and connects that to the laptop."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import tty
from collections.abc import Mapping

from ensemble.client.remote import messages
from ensemble.client.remote.channel import CHUNK_BYTES, Channel, ConnectionLost
from ensemble.exceptions import Refused

# Not `-m ensemble`, with which a file of the user's such as `select.py` would take a module's place.
_PROGRAM = """\
import sys
sys.path[:] = {path!a}
from ensemble import __main__, terminal
terminal.program = {program!a}
__main__.main()
"""


class _Stream:
    """Holds a pipe or a terminal that the command writes to."""

    def __init__(self, size: messages.Size | None, replacements: Mapping[str, str]) -> None:
        self.reading, self.writing = os.openpty() if size else os.pipe()
        self._replacements = [(os.fsencode(old), os.fsencode(new)) for old, new in replacements.items()]
        self._unfinished_line = b""
        self.is_open = True
        if size:
            tty.setraw(self.writing)  # The user's own terminal makes of the line ends what it needs.
            self.resize(size)

    def fileno(self) -> int:
        return self.reading

    def resize(self, size: messages.Size) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self.reading, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))

    def read(self) -> bytes:
        try:
            data = os.read(self.reading, CHUNK_BYTES)
        except OSError:  # That is how a terminal ends.
            data = b""
        self.is_open = bool(data)
        if not self._replacements:
            return data
        text = self._unfinished_line + data
        end = text.rfind(b"\n") + 1 if data else len(text)
        text, self._unfinished_line = text[:end], text[end:]
        for old, new in self._replacements:
            text = text.replace(old, new)
        return text


def run(channel: Channel, start: messages.Start, replacements: Mapping[str, str]) -> None:
    """Runs the command to its end, and reports that. `replacements` are made in all that it prints."""
    with contextlib.ExitStack() as stack:
        arguments, folder = list(start.arguments), ""
        if written := start.written:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ensemble-"))
            arguments[1:1] = written.option, os.path.join(folder, written.name)
            replacements = {**replacements, f"{folder}/": written.shown}
        stdin = subprocess.PIPE if start.input == "typed" else subprocess.DEVNULL
        if start.input == "whole":
            file = stack.enter_context(tempfile.TemporaryFile())
            channel.expect(messages.File)
            channel.receive_content(file.write)
            file.seek(0)
            stdin = file.fileno()
        streams = [_Stream(size, replacements) for size in start.streams]
        process = subprocess.Popen(
            (sys.executable, "-c", _PROGRAM.format(path=sys.path, program=start.program), *arguments),
            bufsize=0,
            stdin=stdin,
            stdout=streams[0].writing,
            stderr=streams[-1].writing,
            start_new_session=True,
        )
        for stream in streams:
            os.close(stream.writing)
        listener = threading.Thread(
            target=_obey, args=(channel, process, streams, start.outlives), daemon=True
        )
        listener.start()
        _pass_output_on(channel, process, streams)
        status = process.wait()
        for name in sorted(os.listdir(folder)) if folder else ():
            channel.send_file(name, os.path.join(folder, name))
    channel.send(messages.Exited(status if status >= 0 else 128 - status))
    listener.join()


def _pass_output_on(channel: Channel, process: "subprocess.Popen[bytes]", streams: list[_Stream]) -> None:
    """Reads on when the laptop has gone, so that a command that outlives it is never held up."""
    while still_open := [stream for stream in streams if stream.is_open]:
        has_ended = process.poll() is not None
        ready = select.select(still_open, [], [], 0.25)[0]
        if has_ended and not ready:  # A process that it has left behind has the other end.
            return
        for stream in ready:
            data, output = stream.read(), messages.Output(streams.index(stream))
            for begin in range(0, len(data), CHUNK_BYTES):
                channel.send_if_possible(output, data[begin : begin + CHUNK_BYTES])


def _obey(
    channel: Channel, process: "subprocess.Popen[bytes]", streams: list[_Stream], outlives: bool
) -> None:
    def send(number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, number)

    with contextlib.suppress(ConnectionLost, Refused):
        while True:
            message, payload = channel.receive()
            if isinstance(message, messages.Interrupt):
                send(signal.SIGINT)
            elif isinstance(message, messages.Resized):
                for stream, size in zip(streams, message.streams, strict=False):
                    stream.resize(size or (0, 0))
            elif isinstance(message, messages.Typed) and process.stdin:
                with contextlib.suppress(OSError, ValueError):
                    process.stdin.write(payload) if payload else process.stdin.close()
    if process.stdin:
        process.stdin.close()
    if not outlives:
        send(signal.SIGTERM)
