"""Brings a session's outputs to the laptop: those that are new, and none over a file that the user has changed."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from ensemble.client.remote import messages
from ensemble.client.remote.channel import Channel, ConnectionLost
from ensemble.client.remote.laptop.target import Fetched, Obstacle, Target
from ensemble.exceptions import Refused

_CHANGED_HERE = (
    "the file here is yours, or has changed since it was fetched. Move it away, or fetch with --to"
)


@dataclass
class Fetch:
    """Holds one fetch, and how it has gone."""

    channel: Channel
    outputs: messages.Outputs
    target: Target
    bytes_brought: int = 0
    current: int = 0
    """How many files had nothing new."""
    left: dict[str, str] = field(default_factory=dict)
    """By name, why a file was not brought."""
    _versions: dict[str, str] = field(default_factory=dict)
    """Of the files that have come to be the same on both sides."""

    def run(self) -> Iterator[str]:
        """Yields the name of each file as it arrives."""
        wanted = dict(sorted(self._wanted().items()))
        self.channel.send(messages.Get(list(wanted)))
        for name, before in wanted.items():
            if self._receive(name, before):
                yield name
        if self._versions and self.outputs.folder == os.path.realpath(self.target.directory):
            self.channel.ask(messages.Have(self._versions), messages.Noted)

    def _wanted(self) -> dict[str, os.stat_result | None]:
        """Returns the names to ask for, each with the file that it is to replace."""
        wanted: dict[str, os.stat_result | None] = {}
        doubtful: dict[str, os.stat_result] = {}
        target = self.target
        for name, stamp in self.outputs.stamps.items():
            try:
                status = target.status(name)
            except Obstacle as obstacle:
                self.left[name] = str(obstacle)
                continue
            if status is None:
                wanted[name] = None
            elif name in target.record and target.record[name].stamp == stamp:
                self.current += 1
            else:
                doubtful[name] = status
        # A rerun, or a further copy of `outputs`, gives a file a new time and often the same content.
        versions = self.channel.ask(messages.Compare(list(doubtful)), messages.Versions).versions
        for name, status in doubtful.items():
            here, there, last = target.version(name, status), versions.get(name), target.record.get(name)
            if here == there:
                self._note(name, here)
                self.current += 1
            elif last and last.version == there:  # Only the user has changed it.
                target.record[name] = Fetched(self.outputs.stamps[name], last.version)
                self.current += 1
            elif last and last.version == here:
                wanted[name] = status
            else:
                self.left[name] = _CHANGED_HERE
        return wanted

    def _receive(self, name: str, before: os.stat_result | None) -> bool:
        if (file := self.channel.expect(messages.File)).name != name:
            raise ConnectionLost("the host has sent another file than was asked for")
        has_begun = False
        try:
            with self.target.writing(name, file.mode, file.modified_ns, before) as stream:
                has_begun = True
                if problem := self.channel.receive_content(stream.write):
                    raise Obstacle(f"it cannot be read on the host: {problem}")
            status = self.target.status(name)
        except (Obstacle, OSError) as error:
            if has_begun and isinstance(error, OSError):  # All that follows would meet the same full disk.
                raise Refused(
                    f"{name}: cannot write it: {error.strerror}. Fix that, and fetch again."
                ) from None
            if not has_begun:
                self.channel.receive_content(lambda data: None)
            self.left[name] = getattr(error, "strerror", None) or str(error)
            return False
        if status:
            self.bytes_brought += status.st_size
            self._note(name, self.target.version(name, status))
        return True

    def _note(self, name: str, version: str) -> None:
        self.target.record[name] = Fetched(self.outputs.stamps[name], version)
        self._versions[name] = version
