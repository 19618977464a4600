"""Puts the files that `report`, `export` and `doctor` have written on the host where the user has asked for them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ensemble.client.remote import messages
from ensemble.exceptions import Refused


class Destination(NamedTuple):
    """Describes where the files of one option go."""

    option: str
    directory: Path
    name: str = ""
    """That of the one file. If it is empty, the host chooses the names."""
    suffix: str = ""
    """What those have to end in."""

    @classmethod
    def of_file(cls, option: str, file: Path) -> "Destination":
        """Returns the destination, or refuses it before the login."""
        if not file.parent.is_dir():
            raise Refused(f"{file}: there is no directory {file.parent}. Make it first.")
        return cls(option, file.parent, file.name)

    def for_the_host(self) -> messages.Written:
        shown = "" if self.directory == Path() else os.path.join(self.directory, "")
        return messages.Written(self.option, self.name, shown)

    def write(self, contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            is_plain = name.isprintable() and "/" not in name and not name.startswith(".")
            if not (name == self.name if self.name else is_plain and name.endswith(self.suffix)):
                raise Refused(f"the host has sent {name!r}, which {self.option} has not asked for.")
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                (self.directory / name).write_bytes(content)
            except OSError as error:
                raise Refused(
                    f"{self.directory / name}: cannot write it: {error.strerror}. Give {self.option} another place."
                ) from None
