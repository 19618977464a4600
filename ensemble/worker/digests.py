"""Gives the text by which two versions of a file are told apart. The client and the nodes both use it."""

import os

MAX_BYTES = 64 * 2**20
"""A larger file is not read."""


def of_file(path: str, status: os.stat_result) -> str:
    """Returns the digest of a regular file's content; or its size and time, if it is too large or unreadable."""
    if status.st_size > MAX_BYTES:
        return by_size_and_time(status)
    import hashlib

    digest = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as stream:
            while block := stream.read(2**18):
                digest.update(block)
    except OSError:
        return by_size_and_time(status)
    return f"sha256:{digest.hexdigest()}"


def by_size_and_time(status: os.stat_result) -> str:
    return f"size-mtime:{status.st_size}-{status.st_mtime_ns}"
