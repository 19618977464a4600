"""Sends the host those of a command's files that it lacks."""

import os

from ensemble import terminal
from ensemble.client.remote import messages, trees
from ensemble.client.remote.laptop.connection import Connection
from ensemble.client.remote.laptop.sources import Sources
from ensemble.client.remote.laptop.two_sides import ONLY_HERE
from ensemble.exceptions import Refused
from ensemble.text import count, size, some


def send(connection: Connection, sources: Sources, purpose: messages.Purpose) -> str:
    """Brings the host's copies up to date. Returns the session that the command has to be given, if any."""
    offer, statuses = sources.offer()
    if not (offer.versions or offer.scopes or offer.directories or offer.outside):
        return ""
    channel, host = connection.channel, connection.host
    wanted = channel.ask(offer, messages.Wanted)
    if wanted.absent:
        terminal.say(f"warning: {host} lacks {some(wanted.absent)}, which this computer has. {ONLY_HERE}")
    if not statuses.keys() >= set(wanted.paths):
        raise Refused(f"{host} has asked for a file that the command does not name. Nothing was sent.")
    if wanted.paths:
        total = size(sum(statuses[path].st_size for path in wanted.paths))
        names = some([os.path.relpath(path) for path in wanted.paths])
        terminal.say(f"Sending {count(len(wanted.paths), 'file')} ({total}) to {host}: {names}.")
    for path in wanted.paths:
        if problem := channel.send_file(path, path, trees.stamp_of(statuses[path])):
            raise Refused(
                f"{os.path.relpath(path)}: cannot send it: {problem}. Nothing on {host} has changed."
            )
    gone = [path for path in wanted.earlier if not os.path.exists(path)]
    installed = channel.ask(messages.Install(gone, purpose), messages.Installed)
    for warning in installed.warnings:
        terminal.say(f"warning: on {host}, {warning}")
    return installed.session
