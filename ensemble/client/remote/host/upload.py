"""Takes the files of one command from the laptop. None gets to its place until all have arrived."""

import contextlib
import glob
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from ensemble.client.remote import messages, trees
from ensemble.client.remote.channel import Channel
from ensemble.client.remote.host.root import KEPT_DAYS, Known, Root, move, partial_name
from ensemble.exceptions import Refused
from ensemble.session import file_tree
from ensemble.session.real_paths import upwards
from ensemble.text import some


class Upload:
    """Holds an offer, and what it changes here."""

    def __init__(self, root: Root, offer: messages.Offer) -> None:
        self._root, self.offer = root, offer
        self._arrivals = root.own_folder("arrived")
        self._defining = set(offer.defining)
        record = root.record()
        self.changed = [path for path in offer.versions if not self._stands(path, record)]
        self._earlier = self._sent_earlier(record)

    def receive(self, channel: Channel) -> None:
        """Asks for the files, apart from those that have arrived for an earlier command and are still waiting."""
        wanted = [path for path in self.changed if not os.path.exists(self.arrived(path))]
        absent = [path for path in self.offer.outside if not os.path.exists(os.path.expanduser(path))]
        channel.send(messages.Wanted(wanted, sorted(self._earlier), absent))
        for path in wanted:
            mode = channel.expect(messages.File).mode | 0o600

            def write(partial: Path, mode: int = mode) -> None:
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
                    if problem := channel.receive_content(stream.write):
                        raise Refused(problem)

            try:
                file_tree.put_whole(Path(self.arrived(path)), partial_name(), write)
            except OSError as error:
                raise Refused(
                    f"cannot store {path} in {self._root.top} on the host: {error.strerror}. Check the quota there."
                ) from None

    def arrived(self, path: str) -> str:
        """Returns where a changed file waits."""
        name = hashlib.sha256(os.fsencode(f"{path}\0{self.offer.versions[path]}")).hexdigest()
        return f"{self._arrivals}/{name}"

    def removable(self, gone: list[str]) -> list[str]:
        """Returns what is to go, each directory after its content."""
        return sorted(self._earlier.intersection(gone), reverse=True)

    def install(self, gone: list[str], in_use: set[str]) -> list[str]:
        """Puts the files in their places, and returns warnings. `in_use` has places that running tasks may hold."""
        root, overruled, removed, kept = self._root, [], [], []
        with root.changing() as record:
            for path in self.removable(gone):
                if os.path.isdir(place := root.place(path)):
                    with contextlib.suppress(OSError):  # It holds what tasks have made.
                        os.rmdir(place)
                elif record.pop(path, None) and os.path.lexists(place):
                    move(place, self._aside(path))
                    removed.append(path)
            for path in self.offer.directories:
                self._make_directory(path)
            changed = set(self.changed)
            for path, version in self.offer.versions.items():
                place, known = root.place(path), record.get(path)
                if path in changed and not self._stands(path, record):  # Or another command has been quicker.
                    if os.path.lexists(place) and not self._is_as_known(path, known):
                        overruled.append(path)
                        self._keep(path)
                    elif place in in_use or (known and not known.was_sent and os.path.exists(place)):
                        self._keep(path)
                    self._make_directory(os.path.dirname(path))
                    move(self.arrived(path), place)
                elif known and known.version == version:
                    kept += [path] if known.was_sent and not self._is_as_known(path, known) else []
                    continue
                record[path] = Known(version, trees.stamp_of(os.stat(place)), was_sent=path in changed)
        return list(self._warnings(overruled, removed, kept))

    def _warnings(self, overruled: list[str], removed: list[str], kept: list[str]) -> Iterator[str]:
        def names(paths: list[str]) -> str:
            return some([os.path.relpath(self._root.place(path), os.environ["PWD"]) for path in paths])

        for paths, what in (
            (overruled, "replaced although it had changed there"),
            (removed, "removed, as here"),
        ):
            if paths:
                yield f"{what}: {names(paths)}. For {KEPT_DAYS} days there is a copy in {self._aside_folder}."
        if kept:
            yield f"changed since it was sent, and left so until you change it here: {names(kept)}."

    def _stands(self, path: str, record: dict[str, Known]) -> bool:
        """Returns whether the file here is to stay: it is the same, or only this side has changed it."""
        place, version, known = self._root.place(path), self.offer.versions[path], record.get(path)
        if not os.path.isfile(place):
            return False
        is_as_known = self._is_as_known(path, known)
        if (
            known
            and known.version == version
            and (is_as_known or not (known.was_sent and path in self._defining))
        ):
            return True
        return not is_as_known and trees.version_of(place, os.stat(place)) == version

    def _is_as_known(self, path: str, known: Known | None) -> bool:
        try:
            status = os.stat(self._root.place(path))
        except OSError:
            return False
        return known is not None and stat.S_ISREG(status.st_mode) and trees.stamp_of(status) == known.stamp

    def _sent_earlier(self, record: dict[str, Known]) -> set[str]:
        """Returns the files in the scopes that were sent and are unchanged, with their directories there."""
        root, scopes = self._root, set(self.offer.scopes)
        for directory, pattern in self.offer.globs:
            names = glob.glob(pattern, root_dir=root.place(directory), recursive=True)
            scopes.update(os.path.normpath(os.path.join(directory, name)) for name in names)
        found: set[str] = set()
        for path, known in record.items():
            if known.was_sent and path not in self.offer.versions:
                way = list(upwards(path))
                if (tops := scopes.intersection(way)) and self._is_as_known(path, known):
                    found.update(each for each in way if len(each) >= min(map(len, tops)))
        return found.difference(self.offer.directories)

    def _make_directory(self, path: str) -> None:
        if not os.path.isdir(place := self._root.place(path)):
            self._make_directory(os.path.dirname(path))
            if os.path.lexists(place):  # It was a file the last time.
                move(place, self._aside(path))
            os.makedirs(place, exist_ok=True)

    def _keep(self, path: str) -> None:
        """Gives a file a second name. On NFS, a task that has it open could not read on once it has none."""
        place, aside = self._root.place(path), self._aside(path)
        try:
            os.link(place, aside)
        except OSError:  # It is a directory, or its file system has no hard links.
            move(place, aside)

    def _aside(self, path: str) -> str:
        os.makedirs(os.path.dirname(place := self._aside_folder + path), exist_ok=True)
        return place

    @cached_property
    def _aside_folder(self) -> str:
        return tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._root.own_folder("replaced"))
