"""Reads bash source just far enough to list its parts, and to say how each placeholder in it is quoted."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

from msgspec import Struct, field

from ensemble.workflow.yaml import shellrisks
from ensemble.workflow.yaml.shellrisks import NAME, NUMBER, SLOT, USE_A_VARIABLE, Limit, Span, Word
from resource_configs.regexes import regex

Quoting = Literal["bare", "double", "single", "ansi", "here", "quoted_here", "raw"]
"""`here` is the body of <<EOF, `quoted_here` that of <<'EOF'. In `raw`, quotes do not work."""


class Spot(Struct):
    """Where one placeholder stands."""

    quoting: Quoting
    limits: list[Limit] = field(default_factory=list)
    joins_neighbour: bool = False
    """Whether even a plain value would join its neighbours, as in `$A{{x}}` or `{{n}}>file`."""
    word: str = ""
    """The whole word, for a bare placeholder."""
    strips_tabs: bool = False


class HereDocument(Struct):
    operator: int
    delimiter: str
    quoted: bool
    strips_tabs: bool
    delimiter_ends: list[int]
    body: tuple[int, int] = (0, 0)


Extent = tuple[int, int]


class ShellCommand(NamedTuple):
    """A simple command; or the end of a compound one, which may have redirections too."""

    start: int
    call: list[Word]
    """Its name and its arguments."""
    outputs: list[Word]
    """The targets of its redirections for output, but for those that append."""


class Outline(Struct):
    """The parts of a text, at any depth."""

    commands: list[ShellCommand] = field(default_factory=list)
    substitutions: list[Extent] = field(default_factory=list)
    arithmetic: list[Extent] = field(default_factory=list)
    subscripts: list[Extent] = field(default_factory=list)
    patterns: list[Extent] = field(default_factory=list)
    """As in `${name%pattern}`."""
    code: list[tuple[int, str]] = field(default_factory=list)
    """What a second shell reads: where it starts, and the text without its outer quotes."""
    prose: list[Extent] = field(default_factory=list)
    """Comments, and the bodies of here-documents."""
    ampersands: list[int] = field(default_factory=list)
    """Where each `&` stands that puts something in the background."""


class _Unreadable(Exception):
    """The text has a syntax error, or syntax that this module does not know."""


_UNREADABLE = shellrisks.only_plain(
    "the quotes and brackets of this text cannot be followed", f"Check that they pair up. {USE_A_VARIABLE}"
)
_IN_BACKQUOTES = shellrisks.only_plain("backquotes change the backslashes in this text", "Use $(...).")
_IN_DEFAULT = shellrisks.only_plain("quotes do not work reliably inside ${...}", USE_A_VARIABLE)
_IN_PATTERN = Limit(
    regex(r"[\w.-]+"),
    f"inside this ${{...}}, a value may have only letters, digits and _.- {USE_A_VARIABLE}",
)
_DUPLICATION = shellrisks.only_plain("bash expands the word after >& twice", "Use &> instead.")
_AFTER_DOLLAR = shellrisks.never("it follows a `$`. Remove that, or write \\$ for a dollar sign.")
_AFTER_NAME = shellrisks.never("it would become part of the $NAME before it. Write ${NAME}.")
_AFTER_BACKSLASH = shellrisks.never("it follows a backslash. Remove that, or write two for one.")
_IN_DELIMITER = shellrisks.never("it cannot name the end of a here-document. Use a fixed word, such as EOF.")

_REDIRECTION = regex(r"[0-9]*(<<<|<<-|<<|[<>]&|&>>?|>[>|]|<>|[<>](?!\())[ \t]*")
_SEPARATOR = regex(r"\|\||\|&?|&&|[;&\n]")
_SUBSCRIPT = regex(r"(?:[A-Za-z_]\w*\[|\[(?![\s\[]))[^\n;]*?\](?=\+?=)")
_VARIABLE = regex(r"\$[A-Za-z_]\w*", re.ASCII)
_PARAMETER = regex(r"[#!]?(?:[\w\0]+|[@*#?$!-])(\[[^\]]*\])?(:?[-=+?]|:)?")
_DELIMITER = regex(r"""(?:[^\s;&|<>()'"\\`$]|'[^'\n]*'|"[^"\\\n]*"|\\[^\n'"\\])+(?=[\s;&|<>)]|$)""")
_LEADING = frozenset({"if", "then", "elif", "else", "while", "until", "do", "{", "!", "time"})
_WORD_ENDS = " \t\n;&|<>()"
_OVERWRITING = frozenset({">", ">|", "&>", ">&"})
_QUOTES = regex(r"""\$?'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""", re.DOTALL)


def scan(text: str) -> tuple[list[Spot], list[HereDocument]]:
    """Returns one spot for each `SLOT` of the text, in order, and the text's here-documents."""
    slots = [found.start() for found in re.finditer(SLOT, text)]
    scanner = _Scanner(text)
    try:
        scanner.commands(closed=False)
    except (_Unreadable, RecursionError):
        return [Spot("raw", [_UNREADABLE]) for _ in slots], []
    spans = scanner.all_spans()
    spots = [scanner.spots.get(slot) or Spot("raw", [_UNREADABLE]) for slot in slots]
    for slot, spot in zip(slots, spots, strict=True):
        spot.limits += (limit for start, end, limit in spans if start <= slot < end)
    return spots, scanner.documents


def outline(text: str) -> Outline:
    """Returns the parts of a text. The outline is empty for a text that cannot be followed."""
    scanner = _Scanner(text)
    try:
        scanner.commands(closed=False)
    except (_Unreadable, RecursionError):
        return Outline()
    for start, end, limit in scanner.all_spans():
        if limit is shellrisks.SECOND_SHELL:
            scanner.outline.code.append((start, _QUOTES.sub(_unquoted, text[start:end].removeprefix("<<<"))))
    return scanner.outline


@lru_cache(maxsize=256)
def ends_in_prose(text: str) -> bool:
    """Whether a word that is added to the text would become part of a comment or a here-document."""
    text += " argument"
    return any(end == len(text) for _, end in outline(text).prose)


def _unquoted(found: re.Match[str]) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", found[2]) if found[2] else found[found.lastindex or 0]


class _Scanner:
    """Reads shell text by recursive descent, and collects its spots, its limits and its outline.

    Each method starts behind the mark that opens its construct, and ends behind the one that closes it.
    """

    def __init__(self, text: str) -> None:
        self.spots: dict[int, Spot] = {}
        self.spans: list[Span] = []
        self.documents: list[HereDocument] = []
        self.outline = Outline()
        self._text, self._at, self._end = text, 0, len(text)
        self._unread: list[HereDocument] = []
        self._name_end = -1

    def all_spans(self) -> list[Span]:
        """Returns all the parts of the text in which values are limited.

        A here-document's body has the limits of its operator's place.
        """
        spans = list(self.spans)
        for document in self.documents:
            spans += [
                (*document.body, limit) for start, end, limit in spans if start <= document.operator < end
            ]
        return spans

    def commands(self, closed: bool) -> None:
        """Reads a list of commands, up to its `)` if it is `closed`, or else to the end of the text."""
        words: list[Word] = []
        outputs: list[Word] = []
        inputs: list[tuple[int, int]] = []
        begin = pipeline = self._at
        open_cases = 0
        while self._skip_blanks():
            start = self._at
            if redirection := self._match(_REDIRECTION):
                target = self._redirection(redirection[1])
                if target and redirection[1] in _OVERWRITING:
                    outputs.append(target)
                if redirection[1][0] == "<":
                    inputs.append((start, self._at))
            elif self._take("(("):
                self._arithmetic("(", "))")
                words = []  # At most `for`.
            elif self._take("("):
                self.commands(closed=True)
                words = []  # They were a function's name, or the head of a `case`.
            elif (separator := self._match(_SEPARATOR)) or self._take(")"):
                self._end_command(words, inputs, outputs)
                outputs = []
                mark = separator[0] if separator else ")"
                if mark == ")" and not open_cases:
                    if not closed:
                        raise _Unreadable
                    return
                if mark == "&" and self._text[start - 1] != ";":  # `;&` ends a branch of a `case`.
                    self.outline.ampersands.append(start)
                if mark == "\n":
                    self._read_here_documents()
                if mark in ("|", "|&"):
                    is_compound = bool(words) and words[0].source in ("}", "done", "fi", "esac")
                    pipeline = begin if is_compound else pipeline
                    inputs = [(pipeline, start)]
                elif words or mark != "\n":
                    pipeline, inputs = self._at, []
                words = []
            else:
                word = self._word()
                keyword = "" if words else word.source
                open_cases = max(0, open_cases + (keyword == "case") - (keyword == "esac"))
                if keyword == "[[":
                    self._test()
                elif word.text == "{" and words and words[0].text == "function":
                    words = []
                elif keyword not in _LEADING:
                    words.append(word)
        if closed:
            raise _Unreadable
        self._end_command(words, inputs, outputs)

    def _end_command(self, words: list[Word], inputs: list[Extent], outputs: list[Word]) -> None:
        self.spans += shellrisks.in_command(words, inputs)
        if words or outputs:
            name = shellrisks.command_at([word.text for word in words])
            call = [] if name is None else words[name:]
            self.outline.commands.append(ShellCommand((words or outputs)[0].start, call, outputs))

    def _skip_blanks(self) -> bool:
        """Skips blanks and comments, and returns whether there is more."""
        while self._take(" ") or self._take("\t") or self._take("\\\n"):
            pass
        if self._take("#"):
            start, newline = self._at - 1, self._text.find("\n", self._at, self._end)
            self._plain_text(self._end if newline < 0 else newline, "bare")
            self.outline.prose.append((start, self._at))
        return self._at < self._end

    def _test(self) -> None:
        words: list[Word] = []
        while self._skip_blanks():
            if self._text[self._at] in _WORD_ENDS:
                self._at += 1
            elif (word := self._word(joins_neighbour=True)).text == "]]":
                self.spans += shellrisks.in_test(words)
                self.outline.arithmetic += ((each.start, each.end) for each in shellrisks.compared(words))
                return
            else:
                words.append(word)
        raise _Unreadable

    def _redirection(self, operator: str) -> Word | None:
        """Reads a redirection, and returns its target unless it is a here-document."""
        start = self._at
        if operator not in ("<<", "<<-"):
            target = self._word()
            if operator in (">&", "<&"):
                self.spans.append((start, self._at, _DUPLICATION))
            return target
        if not (found := self._match(_DELIMITER)):
            raise _Unreadable
        self.spots |= {
            at: Spot("raw", [_IN_DELIMITER]) for at in range(start, self._at) if self._text[at] == SLOT
        }
        delimiter = re.sub(r"""'([^']*)'|"([^"]*)"|\\(.)""", lambda m: m[m.lastindex or 0], found[0])
        self._unread.append(
            HereDocument(start, delimiter, delimiter != found[0], operator == "<<-", [self._at])
        )
        return None

    def _read_here_documents(self) -> None:
        unread, self._unread = self._unread, []
        for document in unread:
            tabs = r"\t*" if document.strips_tabs else ""
            # Without quotes, a backslash at the end of a line joins it to the next.
            line = r"[^\n]*\n" if document.quoted else r"(?:[^\\\n]|\\[\s\S])*\n"
            pattern = re.compile(rf"((?:{line})*?){tabs}{re.escape(document.delimiter)}(?=\n|\Z)")
            found = pattern.match(self._text, self._at, self._end)
            start, end = document.body = found.span(1) if found else (self._at, self._end)
            self.outline.prose.append(document.body)
            if document.quoted:
                self._plain_text(end, "quoted_here")
            else:
                self._within(end, lambda: self._expanding("here", closer=None))
            for at in range(start, end):
                if at in self.spots:
                    self.spots[at].strips_tabs = document.strips_tabs
            if found:
                document.delimiter_ends.append(found.end())
                self._at = min(found.end() + 1, self._end)
            self.documents.append(document)

    def _word(self, joins_neighbour: bool = False) -> Word:
        start, own = self._at, []
        if subscript := _SUBSCRIPT.match(self._text, start, self._end):
            self.spans.append((start, subscript.end(), NAME))
            self.outline.subscripts.append((self._text.index("[", start), subscript.end()))
        while self._at < self._end:
            if self._take("<(") or self._take(">("):
                self._substitution()
            elif self._at > start and self._text[self._at - 1] in "=?*+@!" and self._take("("):
                self._word_list()
            elif self._text[self._at] in _WORD_ENDS:
                break
            elif self._text[self._at] == SLOT:
                own.append(self._slot("bare"))
            elif not self._quotes():
                self._expansion()
        text = self._text[start : self._at]
        joins_neighbour = joins_neighbour or self._text.startswith(("<", ">"), self._at)
        for spot in own:
            spot.word, spot.joins_neighbour = text, spot.joins_neighbour or joins_neighbour
        return Word(text, start, self._at)

    def _word_list(self) -> None:
        """Reads an array's values, or an extended glob."""
        while self._skip_blanks():
            if self._take(")"):
                return
            if not (self._take("\n") or self._take("|")) and self._word().start == self._at:
                break
        raise _Unreadable

    def _quotes(self) -> bool:
        """Reads a quoted string, if one starts here."""
        if self._take("'"):
            self._plain_text(self._find(r"[^']*'"), "single")
            self._at += 1
        elif self._take("$'"):
            end = self._find(r"(?:[^'\\]|\\[\s\S])*'")
            while self._at < end:
                if self._text[self._at] == SLOT:
                    self._slot("ansi")
                elif not self._escape():
                    self._at += 1
            self._at += 1
        elif self._take('"') or self._take('$"'):
            self._expanding("double", closer='"')
        else:
            return False
        return True

    def _expanding(self, quoting: Quoting, closer: str | None) -> None:
        while self._at < self._end:
            if closer and self._take(closer):
                return
            if self._text[self._at] == SLOT:
                self._slot(quoting)
            elif closer != "}" or not self._quotes():
                self._expansion()
        if closer:
            raise _Unreadable

    def _expansion(self) -> None:
        """Reads whatever starts with `$`, a backquote or a backslash; or else one character."""
        if self._take("$(("):
            self._arithmetic("(", "))")
        elif self._take("$["):
            self._arithmetic("[", "]")
        elif self._take("$("):
            self._substitution()
        elif self._take("${"):
            self._parameter()
        elif self._take("`"):
            self._backquotes()
        elif self._match(_VARIABLE):
            self._name_end = self._at
        elif self._text.startswith("$" + SLOT, self._at):
            self._at += 1
            self._slot("raw").limits.append(_AFTER_DOLLAR)
        elif not (self._take("$$") or self._escape()):
            self._at += 1

    def _escape(self) -> bool:
        follows_name = self._name_end == self._at
        if not self._take("\\"):
            return False
        if self._text.startswith(SLOT, self._at):
            self._slot("raw").limits.append(_AFTER_BACKSLASH)
        elif self._take("\n"):
            self._name_end = self._at if follows_name else self._name_end
        else:
            self._at = min(self._at + 1, self._end)
        return True

    def _substitution(self, closed: bool = True) -> None:
        start, outer, self._unread = self._at, self._unread, []
        self.commands(closed)
        self.outline.substitutions.append((start, self._at))
        if self._unread:
            raise _Unreadable
        self._unread = outer

    def _backquotes(self) -> None:
        start, end = self._at, self._find(r"(?:[^`\\]|\\[\s\S])*`")
        if re.search(r"\\[$`\\\"\n]|<<(?<!<<<)(?!<)", self._text[start:end]):
            self._plain_text(end, "raw")
            self.spans.append((start, end, _IN_BACKQUOTES))
        else:
            self._within(end, lambda: self._substitution(closed=False))
        self._at = end + 1

    def _parameter(self) -> None:
        start = self._at
        head = _PARAMETER.match(self._text, start, self._end)
        self._expanding("raw", closer="}")
        if head is None:
            self.spans.append((start, self._at, _UNREADABLE))
            return
        rest = head.end(), self._at
        if head[2] == ":":
            limit = NUMBER
            self.outline.arithmetic.append(rest)
        elif head[2]:
            limit = _IN_DEFAULT
        else:
            limit = _IN_PATTERN
            self.outline.patterns.append(rest)
        self.spans += [(start, head.end(), _IN_PATTERN), (*rest, limit)]
        if head[1]:
            self.outline.subscripts.append(head.span(1))

    def _arithmetic(self, opener: str, closer: str) -> None:
        start, depth = self._at, 0
        while self._at < self._end and (depth or self._text[self._at] != closer[0]):
            character = self._text[self._at]
            depth += (character == opener) - (character == closer[0])
            if character == SLOT:
                self._slot("raw").limits.append(NUMBER)
            elif not self._quotes():
                self._expansion()
        if not self._take(closer):
            raise _Unreadable
        self.spans.append((start, self._at, NAME))  # What an inner command prints is evaluated too.
        self.outline.arithmetic.append((start, self._at))

    def _slot(self, quoting: Quoting) -> Spot:
        spot = self.spots[self._at] = Spot(quoting, joins_neighbour=self._name_end == self._at)
        if spot.joins_neighbour and quoting == "raw":
            spot.limits.append(_AFTER_NAME)
        self._at += 1
        return spot

    def _plain_text(self, end: int, quoting: Quoting) -> None:
        self.spots |= {at: Spot(quoting) for at in range(self._at, end) if self._text[at] == SLOT}
        self._at = end

    def _within(self, end: int, read: Callable[[], None]) -> None:
        outer, self._end = self._end, end
        read()
        self._end = outer

    def _find(self, up_to_closer: str) -> int:
        if found := re.compile(up_to_closer).match(self._text, self._at, self._end):
            return found.end() - 1
        raise _Unreadable

    def _take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._at, self._end)
        self._at += len(mark) if found else 0
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at, self._end):
            self._at = found.end()
        return found
