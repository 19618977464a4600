"""A staging list gives the same tree however often it is repeated or cut off."""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import time
from itertools import count
from pathlib import Path

import pytest

from ensemble.session import file_tree
from ensemble.session.real_paths import RealPaths
from ensemble.session.transfer import Staging
from ensemble.session.unlogged_staging import Unlogged
from ensemble.workflow.staging import parse

SEEDS = int(os.environ.get("STAGING_SEEDS", "6"))
LISTS = {"copy": "copy_input_data", "link": "link_input_data", "move": "move_input_data"}


def stage(*entries, root=".", kind="inputs", turn="0", **fields):
    """Stages entries such as `copy a > b` in `root`/box, and returns the problems."""
    root = Path(root).absolute()
    transfers = [parse(LISTS[entry[:4]], entry[5:]) for entry in entries]
    names = {"task": "box", "shared": "box", "origin": "home", "session": "s", "sessions": "s"}
    bases = {base: str(root / name) for base, name in names.items()}
    return list(map(str, Staging(kind, transfers, bases, root / "log", turn, "owner", **fields).run()))


def make(files, root="."):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


def walk(root):
    return [Path(top, name) for top, directories, files in os.walk(root) for name in directories + files]


def texts(root):
    return {str(path.relative_to(root)): path.read_text() for path in walk(root) if path.is_file()}


def tree(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return stat.filemode(path.stat().st_mode), path.is_file() and path.read_text()

    return {str(path.relative_to(root)): describe(path) for path in walk(root) if path.name != "log"}


class Killed(BaseException):
    pass


class Machine:
    """Kills the staging before its n-th change to a file, and can lose the data that it has not synced."""

    CHANGES = frozenset(
        f"os.{name}" for name in ("rename", "mkdir", "remove", "rmdir", "symlink", "link", "chmod", "utime")
    )

    def __init__(self):
        self.steps_left = None
        self.synced = set()
        self._thread = threading.get_ident()
        sys.addaudithook(self._on_event)

    def _on_event(self, event, arguments):
        # The hook hears every thread, and other tests' fixtures have some.
        if self.steps_left is None or threading.get_ident() != self._thread:
            return
        if event in self.CHANGES or event == "open":
            self.steps_left -= 1
            if self.steps_left < 0:
                raise Killed  # At each further step too, so that nothing is cleared up.

    def cut_off(self, steps, crashes, work):
        """Returns whether `work` got to its end."""
        # Held open, so that no new file gets the inode of an old one.
        old = [os.open(path, os.O_RDONLY) for path in walk("run") if path.is_file()]
        self.synced = {os.fstat(descriptor).st_ino for descriptor in old}
        self.steps_left = steps
        try:
            work()
            return True
        except Killed:
            return False
        finally:
            self.steps_left = None
            for path in walk("run") if crashes else ():
                if path.is_file() and not path.is_symlink() and path.stat().st_ino not in self.synced:
                    os.truncate(path, 0)
            for descriptor in old:
                os.close(descriptor)


@pytest.fixture(scope="module")
def one_machine():
    return Machine()  # An audit hook cannot be removed.


@pytest.fixture
def machine(one_machine, monkeypatch):
    """Its `home` is another file system than its `box`."""
    rename = Path.replace

    def replace(source, target):
        if ("home" in source.parts) != ("home" in Path(target).parts):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(os, "fsync", lambda descriptor: one_machine.synced.add(os.fstat(descriptor).st_ino))
    return one_machine


def build():
    shutil.rmtree("run", ignore_errors=True)
    make(
        {name: name for name in ("box/a", "box/b", "box/d/x", "box/d/sub/y", "home/h/x", "home/mine/m")},
        "run",
    )
    Path("run/box/d/link").symlink_to("sub/y")
    Path("run/box/d/sub").chmod(0o750)


def random_list(rng):
    sources = ["a", "b", "d", "d/sub", "client:///h"]
    targets = ["a", "b", "d", "n", "n/", "e/f", "d/x", "client:///mine", "client:///new"]
    entries = []
    for _ in range(rng.randint(2, 4)):
        source, target = rng.choice(sources), rng.choice([*targets, None])
        entries.append(
            f"{rng.choice(['copy', 'copy', 'move', 'link'])} {source}" + f" > {target}" * bool(target)
        )
        sources += [source, (target or source).rstrip("/")]
    return entries


KNOWN_LISTS = [
    ["copy a > client:///copy", "move a > client:///moved"],
    ["move a > old", "move b > a"],
    ["copy a > old", "copy b > a"],
    ["copy d > e", "copy a > d/new", "move d > client:///mine"],
    ["link d > l", "copy client:///h > input", "copy a > input"],
]


@pytest.mark.parametrize("case", [*KNOWN_LISTS, *range(SEEDS)], ids=str)
def test_a_list_that_is_cut_off_at_any_step_ends_as_one_that_is_not(machine, case):
    rng = random.Random(str(case))
    entries = case if isinstance(case, list) else random_list(rng)
    kind = rng.choice(["inputs", "results"])

    def work():
        return len(stage(*entries, root="run", kind=kind))

    build()
    expected = work(), tree("run")
    for steps in count():
        build()
        has_ended = machine.cut_off(steps, rng.random() < 0.5, work)
        if rng.random() < 0.3:
            machine.cut_off(rng.randrange(steps + 5), False, work)
        assert (work(), tree("run")) == expected, (kind, entries, steps)
        if has_ended:
            break


@pytest.mark.parametrize("kind", ["inputs", "results", "shared_data", "outputs"])
@pytest.mark.parametrize("seed", range(SEEDS // 6))
def test_staging_afresh_gives_what_a_first_staging_would_even_if_it_is_cut_off(machine, seed, kind):
    rng = random.Random(f"{kind} {seed}")
    names = ["a", "b", "a/a", "a/b", "b/c/d"]

    def version():
        chosen = rng.sample(names, 3)
        return {n: str(rng.random()) for n in chosen if not any(m.startswith(f"{n}/") for m in chosen)}

    lists = [
        ["copy client:///case > input", "copy client:///f > input"],
        ["copy client:///case > client:///results", "copy client:///case > client:///mine"],
    ]
    if kind in ("inputs", "results"):
        lists[0].insert(1, "link input > l")
        lists.append(["copy client:///case", "move case > input"])
    entries = rng.choice(lists)
    old, new = version(), version()

    def begin(files):
        shutil.rmtree("run", ignore_errors=True)
        make({"box/own": "", "home/f": "f", "home/mine/m": "m"}, "run")
        make(files, "run/home/case")
        assert not stage(*entries, root="run", kind=kind)

    begin(new)
    expected = tree("run")
    for steps in count():
        begin(old)
        shutil.rmtree("run/home/case")
        make(new, "run/home/case")
        has_ended = machine.cut_off(steps, False, lambda: stage(*entries, root="run", kind=kind, turn="1"))
        # Each resume is a turn of its own for shared_data.
        assert not stage(*entries, root="run", kind=kind, turn="2" if kind == "shared_data" else "1")
        assert tree("run") == expected, (entries, steps)
        if has_ended:
            break


def test_inputs_whose_source_the_list_has_used_up_stay_at_a_fresh_start():
    make({"home/x": "x", "home/new": "new", "box/restart": "old"})
    entries = (
        "copy client:///x > a",
        "move client:///x > b",
        "move restart > old",
        "copy client:///new > restart",
    )
    assert not stage(*entries) and not stage(*entries, turn="1")
    assert texts("box") == {"a": "x", "b": "x", "old": "old", "restart": "new"}


def test_a_further_attempt_has_to_produce_its_results_itself():
    make({"box/f": "first"})
    assert not stage("move f > g", kind="results")
    assert "no such file" in stage("move f > g", kind="results", turn="1")[0]


def test_an_entry_with_another_source_keeps_its_place():
    make({"home/one/a": "1", "home/two/b": "2"})
    assert not stage("copy client:///one > input") and not stage("copy client:///two > input", turn="1")
    assert texts("box") == {"input/b": "2"}


def test_nothing_of_the_user_is_removed():
    make({f"box/res/{name}": "staged" for name in ("edited", "stale", "sub/f", "linked/f")})
    make({"home/res/before": "user", "home/elsewhere/f": "staged"})
    Path("home/res").chmod(0o700)
    assert not stage("copy res > client:///", kind="results")
    make({"home/res/edited": "by the user", "home/res/sub/after": "user"})
    shutil.copystat("home/res/linked/f", "home/elsewhere/f")
    shutil.rmtree("home/res/linked")
    Path("home/res/linked").symlink_to("../elsewhere")
    shutil.rmtree("box/res")
    Path("box/res").mkdir()
    assert not stage("copy res > client:///", kind="results", turn="1")
    assert set(texts("home")) == {"res/before", "res/edited", "res/sub/after", "elsewhere/f"}
    assert stat.S_IMODE(Path("home/res").stat().st_mode) == 0o700


def test_a_tree_is_copied_as_by_cp():
    make({f"home/t/{name}": "text" for name in ("f", "closed/secret", "fixed/tool", os.fsdecode(b"caf\xe9"))})
    for name, text in {
        "l": "f",
        "dl": "closed",
        "closed/up": "../f",
        "no": "../none",
        "abs": "/etc",
        "o": "o",
    }.items():
        Path("home/t", name).symlink_to(text)
    os.link("home/t/f", "home/t/closed/twin")
    os.mkfifo("home/t/pipe")
    for name, mode in {
        "": 0o751,
        "closed": 0o750,
        "closed/secret": 0o400,
        "fixed/tool": 0o777,
        "fixed": 0o555,
    }.items():
        Path("home/t", name).chmod(mode)
        os.utime(Path("home/t", name), (1e9, 1e9))
    Path("expected").mkdir()
    subprocess.run(["cp", "-a", "home/t", "expected/copy"], check=True)
    for turn in "01":
        assert not stage("copy client:///t > copy", turn=turn)
        assert tree("box") == tree("expected")
        assert Path("box/copy/f").samefile("box/copy/closed/twin")
        assert {Path("box/copy", name).stat().st_mtime for name in ("", "closed", "closed/secret")} == {1e9}


def test_a_relative_link_out_of_a_tree_still_leads_to_its_file():
    make({"home/common/table": "table", "home/case/deck": ""})
    Path("home/case/table").symlink_to("../common/table")
    assert not stage("copy client:///case")
    assert Path("box/case/table").is_symlink() and Path("box/case/table").read_text() == "table"


def test_a_link_to_a_directory_is_replaced_and_never_written_through():
    make({"home/one/a": "1", "home/two/b": "2"})
    assert not stage("link client:///one > input")
    Path("log").unlink()  # As a crash of the node can do.
    assert not stage("link client:///one > input") and not stage("link client:///two > input", turn="1")
    assert os.listdir("box/input") == ["b"] and os.listdir("home/one") == ["a"]


def test_a_single_file_arrives_as_a_new_one_that_the_task_can_write():
    make({"home/a": "a"})
    Path("home/a").chmod(0o444)
    os.utime("home/a", (1e9, 1e9))
    assert not stage("copy client:///a")
    assert tree("box") == {"a": ("-rw-r--r--", "a")} and Path("box/a").stat().st_mtime > 1e9


def test_paths_are_resolved_as_by_realpath_while_links_change():
    make({"a/b/f": "", "c/f": ""})
    for name, text in {"l": "a/b", "a/up": "../l/..", "abs": str(Path("l").absolute())}.items():
        Path(name).symlink_to(text)
    real, paths = RealPaths(), [Path(p).absolute() for p in ("l/f", "abs/../b", "a/up/none/x", "abs/f")]
    assert list(map(real.of, paths)) == list(map(os.path.realpath, paths))
    Path("l").unlink()
    Path("l").symlink_to("c")
    real.note_change(real.place(Path("l").absolute()))
    assert list(map(real.of, paths)) == list(map(os.path.realpath, paths))


def test_single_files_and_plain_links_leave_no_log():
    make({"home/a": "a", "home/b": "b", "home/d/f": "f"})
    assert not stage("copy client:///a", "link client:///b", "link client:///d")
    assert sorted(os.listdir()) == ["box", "home"]


def test_a_stopped_copy_keeps_the_old_file():
    make({"tree/new": "new", "old": "old"})
    stop = threading.Event()
    stop.set()
    for source, target in ((Path("tree/new"), Path("old")), (Path("tree"), Path("copy"))):
        with pytest.raises(file_tree.TransferError, match="stopped"):
            file_tree.TreeCopy(source, file_tree.scan(source), ".partial", stop).merge(target, set(), set())
    assert (sorted(os.listdir()), Path("old").read_text()) == (["old", "tree"], "old")


def test_without_a_log_a_sandbox_s_old_copy_is_renewed_and_nothing_is_lost():
    make({"home/case/deck": "good", "box/.partial-0123456789ab": ""})
    make({f"box/input/{name}": "bad" for name in ("deck", "wrong", "checkpoint")})
    os.utime("box/input/wrong", (1e9, 1e9))
    unlogged = Unlogged(sandbox=Path("box").absolute(), first_used=time.time() - 100)
    assert not stage("copy client:///case > input", unlogged=unlogged)
    assert texts("box") == {"input/deck": "good", "input/checkpoint": "bad"}
    assert texts("log.removed") == {"input/wrong": "bad"}


@pytest.mark.parametrize(("there", "expected"), [("result", {"f", "g"}), ("other", {"f", "res/f", "res/g"})])
def test_without_a_log_only_an_equal_tree_counts_as_an_earlier_download(there, expected):
    make({"box/res/f": "result", "box/res/g": "", "home/results/f": there})
    assert not stage("copy res > client:///results", kind="results", unlogged=Unlogged())
    assert set(texts("home/results")) == expected and Path("home/results/f").read_text() == there


def test_without_a_log_a_copy_and_a_move_that_were_made_count():
    make({"box/copy": "f", "box/moved": "f"})
    assert not stage("copy f > copy", "move f > moved", kind="results", unlogged=Unlogged())
