"""Holds what the user has said about an incremental run."""

from typing import NamedTuple


class Choices(NamedTuple):
    """Each of the tasks is named as for `inspect`: by a uid, a path, a part of one, or a pattern."""

    incremental: bool = False
    session: str | None = None
    rerun: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    only: tuple[str, ...] = ()

    def over(self, script: "Choices") -> "Choices":
        """Returns these options of `plan`, with a script's own wherever they say nothing."""
        return script._replace(**{option: given for option, given in self._asdict().items() if given})

    @property
    def names_tasks(self) -> bool:
        return bool(self.rerun or self.keep or self.only)

    @property
    def is_incremental(self) -> bool:
        """Returns whether the run is to go on in an earlier session. Each of the options implies that."""
        return self.incremental or self.session is not None or self.names_tasks
