"""Gives a script's objects the uids of their session, and keeps what the script has written about them true.

Scripts format uids into commands and references. Where an object's uid changes, the specs that name it are rewritten.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from ensemble.exceptions import EnTKValueError
from ensemble.model.task import TaskSpec
from ensemble.workflow import identity
from ensemble.workflow.after import Entries, Entry, Wanted
from ensemble.workflow.identity import first_uid
from ensemble.workflow.pipeline import Pipeline, Stage
from ensemble.workflow.task import Task

Part = Pipeline | Stage | Task
_DECODER = msgspec.json.Decoder(TaskSpec)


class _Called(NamedTuple):
    """Stands for a task in an `after`."""

    uid: str


class _Holder(NamedTuple):
    """Holds an object that has been given another uid, and the number of the first task that was made after that."""

    part: Part
    since: int


class ScriptUids:
    """Knows each uid that a script's objects have had.

    While a script is compared with its session, an object is compiled with the uid that it came with, although the
    script may already see the session's. `end_comparison` makes the two the same again.
    """

    def __init__(
        self,
        shared: str,
        unused: Mapping[str, int],
        words_of_calls: Mapping[str, Iterable[str]],
        warn: Callable[[str], None],
    ) -> None:
        """`unused` has, for each kind, the first number that the session has never had."""
        self._shared, self._unused, self._words_of_calls, self._warn = shared, unused, words_of_calls, warn
        self._by_first_uid: dict[str, Part] = {}
        self._holders: dict[str, _Holder] = {}
        self._settled: set[str] = set()
        """The first uids of the objects that have their uids in the session."""
        self._compiled_as: dict[str, str] = {}
        """By its first uid, the one with which an object is being compared."""
        self._is_in_use: Callable[[str], bool] | None = None
        self._tasks: dict[str, Task] = {}
        """By the uid with which each was last about to be compiled."""
        self._compiled: set[str] = set()
        self._meant: dict[tuple[str, str], Part | None] = {}
        """By a task's first uid and a uid in its text, who had been given that. None if it is a first uid."""
        self._pickled: dict[tuple[str, str], tuple[Task, Part]] = {}
        self._entries: WeakKeyDictionary[Entries, Entries | None] = WeakKeyDictionary()
        self._has_warned = False

    def begin_comparison(self, is_in_use: Callable[[str], bool]) -> None:
        """From now on an object keeps its uid, unless an earlier batch has that in use."""
        self._is_in_use = is_in_use

    def end_comparison(self, session_uids: Mapping[str, str]) -> None:
        """Gives the objects their uids in the session, by those that they were compiled with."""
        compiled_as, self._compiled_as, self._is_in_use = self._compiled_as, {}, None
        self._pickled.clear()
        self._entries.clear()
        for first, compiled in compiled_as.items():
            if uid := session_uids.get(compiled):
                self.take_over(self._by_first_uid[first], uid)

    def compiled_as(self, part: Part) -> str:
        return self._compiled_as.get(first_uid(part), part.uid)

    def task(self, compiled_as: str) -> Task:
        return self._tasks[compiled_as]

    def admit(self, part: Part) -> None:
        """Takes note of an object that is about to be compiled, and gives it a new uid if its own is not free."""
        first = first_uid(part)
        if self._by_first_uid.setdefault(first, part) is part and not (
            first in self._settled or first in self._compiled_as
        ):
            if (self._is_in_use or self._is_the_sessions)(part.uid) and identity.number_of(first) is not None:
                self.show(part, self.new_uid(part.uid))
            if self._is_in_use:
                self._compiled_as[first] = part.uid
            else:
                self._settled.add(first)
        if isinstance(part, Task):
            self._tasks[self.compiled_as(part)] = part

    def take_over(self, part: Part, uid: str) -> None:
        """Gives an object its uid in the session, for good."""
        self.show(part, uid)
        self._by_first_uid.setdefault(first_uid(part), part)
        self._settled.add(first_uid(part))
        if isinstance(part, Task):
            self._tasks[uid] = part

    def show(self, part: Part, uid: str) -> None:
        """Has the script see this uid on the object."""
        if part.uid != uid:
            identity.skip_past([uid])
            vars(part).update(
                {"_ens_first_uid": first_uid(part), "uid" if isinstance(part, Task) else "_uid": uid}
            )
            self._holders[uid] = _Holder(part, identity.next_number("task"))
            self._entries.clear()

    def new_uid(self, uid: str) -> str:
        """Returns the uid for an object that the session has never had, and that came with this one."""
        if not self._is_the_sessions(uid):
            return uid
        self.avoid_the_sessions()
        return identity.next_uid(uid.partition(".")[0])

    def avoid_the_sessions(self) -> None:
        """Makes sure that objects which are made from now on need no other uids."""
        identity.skip_past((), self._unused)

    def _is_the_sessions(self, uid: str) -> bool:
        number = identity.number_of(uid)
        return number is not None and number < self._unused[uid.partition(".")[0]]

    def rewrite(self, spec: TaskSpec) -> TaskSpec:
        """Returns a task that has just been compiled, with the uids that those it names are compiled with now."""
        task = self._tasks[spec.uid]

        def present(uid: str, word: str) -> str:
            part = self._meant_by(task, uid, word)
            return uid if part is None else self.compiled_as(part)

        spec = substituted(spec, present, self._shared)
        if spec.after and isinstance(wanted := spec.after[0], Wanted):
            spec = replace(spec, after=(replace(wanted, entries=self._after(wanted.entries, present)),))
        for word in self._words_of_calls.get(spec.uid, ()) if spec.call else ():
            for uid in () if _is_elsewhere(word, self._shared) else identity.IN_TEXT.findall(word):
                if (part := self._meant_by(task, uid, word)) is None:
                    continue
                if self._is_in_use:
                    self._pickled[first_uid(task), uid] = task, part
                else:
                    _check_pickled(task, uid, part, part.uid)
        self._compiled.add(first_uid(task))
        return spec

    def check_calls(self, session_uids: Mapping[str, str]) -> None:
        """Refuses a call that holds a uid which is to change, since a pickle cannot be rewritten."""
        for (_, uid), (task, part) in self._pickled.items():
            _check_pickled(task, uid, part, session_uids.get(self.compiled_as(part), part.uid))

    def _after(self, entries: Entries, present: Callable[[str, str], str]) -> Entries:
        def entry(item: Entry) -> Entry:
            if isinstance(item, Task):
                self.admit(item)
                return item if (uid := self.compiled_as(item)) == item.uid else _Called(uid)
            if isinstance(item, str):
                return type(item)(identity.IN_TEXT.sub(lambda found: present(found[0], item), item))
            return item

        if entries not in self._entries:
            items = list(map(entry, entries.items))
            self._entries[entries] = None if items == entries.items else Entries(items)
        return self._entries[entries] or entries

    def _meant_by(self, task: Task, uid: str, word: str) -> Part | None:
        """Returns the object that had this uid when the script gave the task its text, if one is known."""
        key, original = (first_uid(task), uid), self._by_first_uid.get(uid)
        if key not in self._meant:
            self._meant[key] = None
            if holder := self._holders.get(uid):
                born, is_path = identity.number_of(key[0]), _is_in_session(word, self._shared)
                # A sandbox's whole path comes from `path`, which is the session's.
                if is_path or key[0] in self._compiled or born is None or born >= holder.since:
                    self._meant[key] = holder.part
                if original and original is not holder.part and not is_path:
                    self._warn_of_doubt(task, uid, original, holder.part, self._meant[key] or original)
        return self._meant[key] or original

    def _warn_of_doubt(self, task: Task, uid: str, original: Part, holder: Part, meant: Part) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"{task.luid} names {uid}. {original.luid} was made with that uid, and {holder.luid} has it in the "
                f"session; it is taken to mean {meant.luid}. To leave no doubt, use `path`, or names."
            )


def _check_pickled(task: Task, uid: str, part: Part, final: str) -> None:
    if final != uid:
        raise EnTKValueError(
            f"{task.luid}: its function or its arguments hold '{uid}', the uid that {part.luid} was made with. In the "
            f"session that is {final}, and a call cannot be rewritten. Give the task a `sandbox` by name, or pass its "
            "`path` from a callback."
        )


def substituted(spec: TaskSpec, new_uid: Callable[[str, str], str], shared: str) -> TaskSpec:
    """Returns a spec with other uids in its text. `new_uid` is given each, and the word that it is in.

    Its own `uid`, its name and its `after` stay, and so do paths that lead out of the session.
    """
    if not identity.IN_TEXT.search(
        text := msgspec.json.encode(replace(spec, uid="", name="", after=())).decode()
    ):
        return spec

    def in_word(found: re.Match[str]) -> str:
        if _is_elsewhere(word := found[0], shared):
            return word
        return identity.IN_TEXT.sub(lambda uid: new_uid(uid[0], word), word)

    if (new := identity.WORD_WITH_UID.sub(in_word, text)) == text:
        return spec
    return replace(_DECODER.decode(new), uid=spec.uid, name=spec.name, after=spec.after)


def _is_elsewhere(word: str, shared: str) -> bool:
    """Returns whether a word is an absolute path outside the session, such as that of another session's sandbox."""
    # What follows a reference is a word of its own, such as `/task.000003.out`.
    before = identity.IN_TEXT.split(word, maxsplit=1)[0]
    return before.startswith("/") and before != "/" and not _is_in_session(word, shared)


def _is_in_session(word: str, shared: str) -> bool:
    # A space in the session's own path leaves only the end of that in the word.
    return bool(shared) and f"{identity.BETWEEN_WORDS.split(shared)[-1]}/" in word
