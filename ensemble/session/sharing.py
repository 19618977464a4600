"""Lets a group read a session, and never write to it.

Modes alone cannot do that: under umask 002, each file that a pilot, a task or a later `resume` makes would be open
to the group, and whoever can write to the inbox or to a script runs commands as the owner. So each directory gets a
default ACL, which the kernel applies in place of the umask. A file that is made with mode 600 stays private.
"""

import contextlib
import errno
import grp
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from ensemble.exceptions import Refused
from ensemble.session.directory import Session

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_VERSION = 2
_OWNER, _OWNING_GROUP, _NAMED_GROUP, _MASK, _OTHERS = 0x01, 0x04, 0x08, 0x10, 0x20
_NO_ID = 2**32 - 1
_READ_AND_ENTER = 0o5
# The workers' and Flux's contacts, also while they are being written, and what `pre_exec` hands on to ranks.
_SECRET = re.compile(r"\.?contact\.json|\.?submitter\.contact|.*\.env$")


def share(session: Session, group_name: str) -> list[str]:
    """Opens a session, live or ended, to a group for reading. Returns warnings about the directories above it."""
    group, top = _group_id(group_name), session.directory.resolve()
    try:
        # Under umask 077 a file's mode does not tell whether it was meant to be private.
        modes_tell = bool(session.config_file.stat().st_mode & stat.S_IRGRP)
        _close(top)  # Until nothing in it is writable.
        _share_contents(str(top), group, modes_tell)
        os.setxattr(top, _ACCESS, _acl(0o700, group))
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            raise Refused(
                f"{top}: this file system has no POSIX ACLs, without which new files could not be kept read-only. "
                "Copy the session to one that has, and share the copy; or hand out `ensemble report`."
            ) from None
        raise Refused(
            f"{error.filename}: cannot share it: {error.strerror}. The session is private."
        ) from None
    return list(_warnings(top, group, group_name))


def close_unless_shared(session: Session) -> None:
    """Makes a copy private if it has lost its ACLs, as by `cp -r`: its new files could be open to writing."""
    try:
        os.getxattr(session.directory, _DEFAULT)
    except OSError:
        if session.directory.stat().st_uid == os.geteuid():
            _close(session.directory)


def _close(directory: Path) -> None:
    if (mode := stat.S_IMODE(directory.stat().st_mode)) & 0o077:
        directory.chmod(mode & ~0o077)


def _group_id(name: str) -> int:
    try:
        return grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        if name.isascii() and name.isdecimal() and int(name) < _NO_ID:
            return int(name)
        raise Refused(f"there is no group {name!r}. `id -Gn` lists yours.") from None


def _share_contents(top: str, group: int, modes_tell: bool) -> None:
    unread = [top]
    while unread:
        directory = unread.pop()
        # A running job removes files meanwhile. What it makes after the default is set has that already.
        with contextlib.suppress(FileNotFoundError):
            os.setxattr(directory, _DEFAULT, _acl(0o700, group))
            for entry in list(os.scandir(directory)):
                with contextlib.suppress(FileNotFoundError):
                    if _share_entry(entry, group, modes_tell):
                        unread.append(entry.path)


def _share_entry(entry: os.DirEntry[str], group: int, modes_tell: bool) -> bool:
    """Opens one entry for reading, unless it is a link or private. Returns whether it is a directory to go into."""
    mode = entry.stat(follow_symlinks=False).st_mode
    is_private = not mode & 0o077 and (modes_tell or _SECRET.match(entry.name))
    if stat.S_ISLNK(mode) or is_private:
        return False
    os.setxattr(entry.path, _ACCESS, _acl(mode, group), follow_symlinks=False)
    return stat.S_ISDIR(mode)


def _acl(mode: int, group: int) -> bytes:
    """Returns, in Linux's format, an ACL that adds the group as a reader, and lets only the owner write.

    The group has an entry of its own, which a later `chmod g+w` does not widen.
    """
    owner = mode >> 6 & 0o7
    entries = (
        (_OWNER, owner, _NO_ID),
        (_OWNING_GROUP, mode >> 3 & _READ_AND_ENTER, _NO_ID),
        (_NAMED_GROUP, owner & _READ_AND_ENTER, group),
        (_MASK, (owner | mode >> 3) & _READ_AND_ENTER, _NO_ID),
        (_OTHERS, mode & _READ_AND_ENTER, _NO_ID),
    )
    return struct.pack("<I", _VERSION) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def _warnings(top: Path, group: int, group_name: str) -> Iterator[str]:
    above = [(quote(str(directory)), directory.stat()) for directory in top.parents]
    for path, status in above:
        if not status.st_mode & (stat.S_IXGRP if status.st_gid == group else stat.S_IXOTH):
            yield f"by its mode, {group_name} cannot pass through {path}. Open it, or copy the session elsewhere."
            return
    if loose := [
        path for path, status in above if status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
    ]:
        yield (
            "others can rename what is in the directories above the session, and so put their own code in its "
            f"place. To prevent that: chmod +t {' '.join(loose)}"
        )
