"""The channel, a fetch from a host that sends odd names, and what an upload does to the host's files."""

import contextlib
import os
import threading
from pathlib import Path

import pytest

from ensemble.client.remote import channel as channels
from ensemble.client.remote import messages, trees
from ensemble.client.remote.channel import Channel, ConnectionLost
from ensemble.client.remote.host.root import Root
from ensemble.client.remote.host.upload import Upload
from ensemble.client.remote.laptop.fetching import Fetch
from ensemble.client.remote.laptop.target import Target
from ensemble.client.remote.laptop.written import Destination
from ensemble.exceptions import Refused


@contextlib.contextmanager
def connected():
    there, back = os.pipe(), os.pipe()
    with open(there[1], "wb", buffering=0) as to_host, open(back[1], "wb", buffering=0) as to_laptop:
        with (
            contextlib.closing(Channel(back[0], to_host, 60)) as laptop,
            contextlib.closing(Channel(there[0], to_laptop, 60)) as host,
        ):
            yield laptop, host
        for end in (laptop, host):
            with contextlib.suppress(ConnectionLost):
                while True:
                    end.receive()
    os.close(there[0])
    os.close(back[0])


@pytest.mark.parametrize("noise", [b"", b"You have new mail.\n"])
def test_silence_or_noise_ends_a_wait_and_a_send_that_is_stuck(noise, monkeypatch):
    monkeypatch.setattr(channels, "_TICK_SECONDS", 0.01)
    silent, full = os.pipe(), os.pipe()
    os.write(silent[1], noise)
    with open(full[1], "wb", buffering=0) as writing:
        channel = Channel(silent[0], writing, 0.1)
        why = "something else has written" if noise else "nothing has come for 0.1 s"
        with pytest.raises(ConnectionLost, match=why):
            channel.send_bytes("large", bytes(2**22))
        with pytest.raises(ConnectionLost, match=why):
            channel.receive()
    for descriptor in (*silent, full[0]):
        os.close(descriptor)


def fetch(contents, meanwhile=lambda name: None):
    """Fetches into `target` from a host that has these files. Returns the names that came, and those left."""

    def serve(host):
        compared = host.expect(messages.Compare).names
        versions = {}
        for name in compared:
            Path("scratch").write_bytes(contents[name])
            versions[name] = trees.version_of("scratch", os.stat("scratch"))
        host.send(messages.Versions(versions))
        for name in host.expect(messages.Get).names:
            meanwhile(name)
            host.send_bytes(name, contents[name])

    outputs = messages.Outputs("s", "", {name: os.urandom(4).hex() for name in contents}, [], [])
    with connected() as (laptop, host), Target("target") as target:
        (thread := threading.Thread(target=serve, args=(host,))).start()
        came = list((fetching := Fetch(laptop, outputs, target)).run())
        thread.join()
    Path("scratch").unlink(missing_ok=True)
    return came, set(fetching.left)


def test_a_fetch_writes_nowhere_but_in_its_target(tmp_path):
    os.makedirs("target/folder")
    os.mkdir("outside")
    Path("outside/file").write_text("mine")
    for name, to in {"way": "../outside", "link": "../outside/file", "dangling": "../outside/new"}.items():
        os.symlink(to, f"target/{name}")
    bad = {
        *(
            "../outside/new",
            f"{tmp_path}/outside/new",
            "a/../../outside/new",
            "",
            ".",
            "a//b",
            "a\0b",
            "x" * 300,
        ),
        *(
            "way/new",
            "way/file",
            "link",
            "dangling",
            "folder",
            ".GIT/hooks/x",
            "a/.ssh/y",
            trees.FETCH_RECORD,
        ),
    }
    good = ["-rf", "a b/'c'\n\"é\"", "caf\udce9", "..."]
    assert fetch(dict.fromkeys([*bad, *good, "-rf/below"], b"new")) == (sorted(good), bad | {"-rf/below"})
    assert (sorted(os.listdir()), os.listdir("outside")) == (["outside", "target"], ["file"])
    assert Path("outside/file").read_text() == "mine"
    assert all(Path("target", name).read_text() == "new" for name in good)


def test_a_fetch_overwrites_only_what_it_has_brought_itself():
    os.mkdir("target")
    Path("target/own").write_text("mine")
    Path("target/equal").write_text("1")
    names = ["plain", "same", "edited", "only edited", "deleted", "edited meanwhile"]
    assert fetch(dict.fromkeys([*names, "own", "equal"], b"1")) == (sorted(names), {"own"})
    for name in ("edited", "only edited"):
        Path("target", name).write_text("mine")
    Path("target/deleted").unlink()

    def edit(name):
        if name == "edited meanwhile":
            Path("target", name).write_text("mine")

    now = dict.fromkeys([*names, "equal"], b"2") | dict.fromkeys(["same", "only edited", "deleted"], b"1")
    came, left = fetch(now, edit)
    assert (set(came), left) == ({"plain", "deleted", "equal"}, {"edited", "edited meanwhile"})
    assert {Path("target", name).read_text() for name in ("own", "only edited", *left)} == {"mine"}
    assert not list(Path("target").glob(".partial-*"))


@pytest.mark.parametrize("name", ["../page.html", ".bashrc", "/page.html", "run.yaml"])
def test_a_command_s_file_has_to_have_a_name_that_was_asked_for(name):
    with pytest.raises(Refused, match="has not asked for"):
        Destination("-o", Path("pages"), suffix=".html").write({name: b""})
    assert os.listdir() == []


def test_an_upload_loses_nothing_that_was_made_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setenv("ENSEMBLE_REMOTE_DIRECTORY", str(tmp_path))
    monkeypatch.setenv("PWD", str(tmp_path))
    root = Root()

    def upload(texts):
        offer = messages.Offer(texts, ["/run.yaml"], [], ["/in"], [], [])
        with connected() as (laptop, host):
            taken = Upload(root, offer)
            (thread := threading.Thread(target=taken.receive, args=(host,))).start()
            wanted = laptop.expect(messages.Wanted)
            for path in wanted.paths:
                laptop.send_bytes(path, texts[path].encode())
            thread.join()
        return set(wanted.paths), "\n".join(taken.install(wanted.earlier, set()))

    first = dict.fromkeys(["/run.yaml", "/log", "/both", "/same", "/kind", "/in/old/a", "/in/used"], "1")
    assert upload(first) == (set(first), "")
    for name in ("run.yaml", "log", "both", "in/used", "in/made"):
        Path(name).write_text("the host's")
    second = {"/run.yaml": "1", "/log": "1", "/both": "2", "/same": "1", "/kind/now": "2"}
    wanted, warnings = upload(second)
    assert wanted == {"/run.yaml", "/both", "/kind/now"}
    assert "changed there: run.yaml, both." in warnings and "change it here: log." in warnings
    assert [Path(name).read_text() for name in ("run.yaml", "log", "both")] == ["1", "the host's", "2"]
    assert sorted(os.listdir("in")) == ["made", "used"]
    (aside,) = Path(".ensemble/replaced").iterdir()
    assert [(aside / name).read_text() for name in ("both", "in/old/a", "kind")] == ["the host's", "1", "1"]
