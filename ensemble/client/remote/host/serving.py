"""Answers the laptop's requests on stdin and stdout, until the laptop has gone."""

import contextlib
import glob
import os
import sys
import tempfile

from ensemble import __version__
from ensemble.client.remote import messages, trees
from ensemble.client.remote.channel import Channel, ConnectionLost
from ensemble.client.remote.host.root import Known, Root, change_directory
from ensemble.exceptions import EnTKError, InputError, Refused
from ensemble.text import some

SILENCE_SECONDS = 600.0
"""A laptop that sleeps for less finds its command as it was."""


def main() -> None:
    sys.path[:] = map(os.path.abspath, sys.path)
    with open(os.dup(1), "wb", buffering=0) as writing:
        os.dup2(2, 1)  # Nothing that is printed by mistake may get between the messages.
        writing.write(b"%b%d %b\n" % (messages.GREETING, messages.PROTOCOL, __version__.encode()))
        channel = Channel(0, writing, SILENCE_SECONDS)
        with contextlib.suppress(ConnectionLost), contextlib.closing(channel):
            try:
                with contextlib.ExitStack() as stack:
                    _Server(channel, stack).serve()
            except (InputError, EnTKError) as error:
                channel.send(messages.Failure(str(error)))
            except OSError as error:
                place = error.filename2 or error.filename or "a file"
                channel.send(
                    messages.Failure(f"on the host, {place}: {error.strerror}. Fix that, and try again.")
                )
            while True:  # The laptop may be sending still, and has to get as far as the answer.
                channel.receive()


class _Server:
    """Holds what one connection has been told. Each request imports what it needs, so that a command starts soon."""

    def __init__(self, channel: Channel, stack: contextlib.ExitStack) -> None:
        self._channel, self._stack = channel, stack
        enter = channel.expect(messages.Enter)
        os.environ.update(enter.environment)
        self._root = Root()
        self._path, self._directory = enter.directory, self._root.place(enter.directory)
        os.makedirs(self._directory, exist_ok=True)
        change_directory(self._directory)
        self._replacements: dict[str, str] = {}

    def serve(self) -> None:
        channel = self._channel
        while True:
            match request := channel.receive()[0]:
                case messages.Glob(pattern, recursive):
                    channel.send(messages.Paths(glob.glob(os.path.expanduser(pattern), recursive=recursive)))
                case messages.Read(path):
                    channel.send_file(path, os.path.expanduser(path))
                case messages.Locate(session):
                    channel.send(messages.Paths(self._workflow_of(session)))
                case messages.Offer():
                    channel.send(self._take(request))
                case messages.ListOutputs(session):
                    self._give_outputs(session)
                case messages.Start():
                    from ensemble.client.remote.host import command

                    command.run(channel, request, self._replacements)
                    return
                case _:
                    raise ConnectionLost("the laptop has sent a message out of turn")

    def _workflow_of(self, name: str) -> list[str]:
        from ensemble.session import store
        from ensemble.views.observer import Observer

        observer = Observer(store.find_own(name))
        made = [record.provenance for record in observer.journal.provenance or ()]
        files = [each.file for each in made if each.file and each.file.endswith((".yaml", ".yml"))]
        return (
            [self._root.path(os.path.normpath(files[-1]))]
            if files and observer.state.ended is not None
            else []
        )

    def _take(self, offer: messages.Offer) -> messages.Installed:
        from ensemble.client.remote.host import overlay
        from ensemble.client.remote.host.upload import Upload

        root, upload = self._root, Upload(self._root, offer)
        upload.receive(self._channel)
        request = self._channel.expect(messages.Install)
        purpose, gone = request.purpose, upload.removable(request.gone)
        origin = root.place(purpose.origin or self._path)
        touched = set(filter(os.path.isfile, map(root.place, [*upload.changed, *gone])))
        if not touched:
            return messages.Installed(upload.install(gone, set()))
        from ensemble.client.remote.host import live

        users = live.users_of(touched, root, origin)
        own = live.session_to_go_on_in(purpose, origin) if users else None
        if users and purpose.only_plans:
            top = self._stack.enter_context(tempfile.TemporaryDirectory(dir=root.own_folder("plans")))
            changes = {**dict.fromkeys(gone), **{path: upload.arrived(path) for path in upload.changed}}
            new = (path for path in offer.directories if not os.path.isdir(root.place(path)))
            overlay.build(top, root, changes, [self._path, root.path(origin), *new])
            change_directory(os.path.normpath(top + self._path))
            self._replacements[top.removeprefix(root.top)] = ""
            return messages.Installed([], str(own.directory) if own else "")
        for session, needed in users:
            if not (own and own.directory.samefile(session.directory)):
                names = some(sorted(os.path.relpath(place, self._directory) for place in needed))
                raise Refused(
                    f"{names}: that has changed here, and {session.name} still needs it as it was. Nothing on the "
                    "host has changed. Bring the change into that session with `run --incremental`, wait for its "
                    "end, or work in a copy of this folder."
                )
        return messages.Installed(upload.install(gone, {place for _, needed in users for place in needed}))

    def _give_outputs(self, name: str) -> None:
        from ensemble.client.remote.host.outputs import SessionOutputs
        from ensemble.session import store

        channel, root = self._channel, self._root
        outputs = SessionOutputs(store.find(name), root, self._directory)
        channel.send(listing := outputs.listing())
        places = {each: os.path.join(outputs.base, each) for each in listing.stamps}
        versions = {}
        for each in channel.expect(messages.Compare).names:
            with contextlib.suppress(OSError):
                versions[each] = trees.version_of(places[each], os.stat(places[each]))
        channel.send(messages.Versions(versions))
        for each in channel.expect(messages.Get).names:
            channel.send_file(each, places[each])
        fetched = channel.expect(messages.Have).versions
        with root.changing() as record:
            for each, version in fetched.items():
                record[root.path(places[each])] = Known(version, listing.stamps[each], was_sent=False)
        channel.send(messages.Noted())
