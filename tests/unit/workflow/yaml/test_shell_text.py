"""A value in shell text arrives as exactly its text. Real bash is the judge."""

import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ensemble.workflow.yaml.placeholders import Problem
from ensemble.workflow.yaml.template import Copy, Template
from tests.support.yaml_reading import HOSTILE, assert_refused, tasks

# Shell text, and what it prints, with @ for the placeholder and for its value. `show` is printf '[%s]'.
PLACES = [
    ("show @", "[@]"),
    ("show a@b @@", "[a@b][@@]"),
    ('show "@" "a @ b"', "[@][a @ b]"),
    ("show '@' 'a @ b'", "[@][a @ b]"),
    (r"show $'\x4@\t'", "[\x04@\t]"),
    ('show $"@"', "[@]"),
    ('show $V@ "$V@" ${V}@ "$V\\\n@"', "[v@][v@][v@][v@]"),
    ("""show "it's @" 'a " @' \\'@ \\"@ \\\\@ \\$@""", """[it's @][a " @]['@]["@][\\@][$@]"""),
    ("""show "$(show @ "@" '@')" """, "[[@][@][@]]"),
    ("""show "a $(show "b $(show '@')") @" """, "[a [b [@]] @]"),
    ("""show "`show @ "@" '@'`" """, "[[@][@][@]]"),
    ("""show "$(case a in a) show @;; (b) :;; esac; show "@") @" """, "[[@][@] @]"),
    ("""show "$( (show @); show ')' @) @" """, "[[@][)][@] @]"),
    ("show a#@ # it's @\nshow @", "[a#@][@]"),
    ("""show "${V:-"}"}@" ${#V}@ $((1 << 2))@ "$?@" """, "[v@][1@][4@][0@]"),
    ('A=@; export B=@ "C=@"; show "$A" "$B" "$C"', "[@][@][@]"),
    ('A=(@ "@"); show "${A[*]}"', "[@ @]"),
    ('f() { local A=@; show "$A"; }; f', "[@]"),
    ('for each in @; do show "$each"; done', "[@]"),
    ("show {a,@} {@}", "[a][@][{@}]"),
    ("show @>&1", "[@]"),
    ("[[ @ == '@' && a@ =~ ^a@$ ]] && [ x@ = \"x@\" ] && show same", "[same]"),
    ("case @ in @) show same;; esac", "[same]"),
    ("cat <(show @) <<< ignored; cat <<< @", "[@]@\n"),
    ("bash -c 'printf [%s] \"$1\"' name @", "[@]"),
    ("cat <<EOF\n@\n'@' \"@\" $V@ $(show @)\nEOF\nshow @", "@\n'@' \"@\" v@ [@]\n[@]"),
    ("cat <<'EOF'\n@\n$V@ \\@ it's\nEOF\nshow @", "@\n$V@ \\@ it's\n[@]"),
    ("cat <<-EOF\n\t@.\n\tEOF", "@.\n"),
    ("cat <<A; cat <<\\EOF; show @\n@\nA\n@@\nEOF", "@\n@@\n[@]"),
    ('show "$(cat <<EOF\n@.\nEOF\n)" "$(cat <<"EOF"\n@.\nEOF\n)"', "[@.][@.]"),
]
VALUES = [
    HOSTILE, "", "plain", "2", "1..3", "a,b", "done", "`touch x`", "\\", "a\\\nb", "'", '"', ")", "}", "~", "#", "$V",
    "one\ntwo\n", "EOF", "a\nEOF\ntouch x\n", "EOF) ; touch x", "A\nEOF_X", "\tb\n\tc", "!!", " é☃ ", "{{x}}", "\r",
]  # fmt: skip


def filled(text, value):
    return Template(text.replace("@", "{{x}}"), (), "command").fill(Copy({"x": value}))


def assert_arrives(value):
    """All places in one bash, each through `eval` as in the wrapper."""
    script = 'V=v; show() { printf "[%s]" "$@"; }; for text; do eval "$text"; printf "\\0"; done'
    texts = [filled(text, value) for text, _ in PLACES]
    done = subprocess.run(
        ["bash", "-c", script, "bash", *texts], capture_output=True, check=False, stdin=subprocess.DEVNULL
    )
    printed = zip(PLACES, done.stdout.decode().split("\0"), strict=False)
    assert {text: got for (text, _), got in printed} == {
        text: want.replace("@", value) for text, want in PLACES
    }
    assert (done.stderr, os.listdir()) == (b"", [])


@pytest.mark.parametrize("value", VALUES)
def test_a_value_arrives_in_every_place(value):
    assert_arrives(value)


_PIECES = [
    *"'\"`$\\(){}[]<>|&;#*?~!=,.- \t\n\rxV0é",
    "EOF",
    "$(touch x)",
    "\\n",
    "$'",
    "esac",
    "\x02",
    "\x1b",
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_any_value_arrives_in_every_place(value):
    assert_arrives(value)


# Each keeps what the text inside it prints. N numbers the here-documents.
_NESTINGS = [
    'printf %s "$(INNER\n)"', "(INNER\n)", "{ INNER\n}", "cat <(INNER\n)", "case a in b) ;; a) INNER\n;; esac",
    "if [[ a < b && (c =~ (c|d)) ]]; then INNER\nfi", 'A=$( INNER\n); printf %s "$A"', "f() { INNER\n}; f",
    "cat <<EN | head -c -1\n$( INNER\n)\nEN", ": \\' '\"' \"'\" $'\\'' # ) ' \"\nINNER",
    ": <<'EN'\n' \" ) (\nEN\nINNER", ': "${V:-")"}" $((1 << (2))) a#b; INNER',
]  # fmt: skip


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(_NESTINGS), max_size=4),
    st.sampled_from(["show @", 'show "@"', "show '@'", "head -c -1 <<EOF\n[@]\nEOF"]),
    st.sampled_from(VALUES),
)
def test_a_value_arrives_however_deep_it_stands(nestings, text, value):
    for number, nesting in enumerate(nestings):
        text = nesting.replace("EN", f"E{number}").replace("(INNER", "( INNER").replace("INNER", text)
    script = 'show() { printf "[%s]" "$@"; }; eval "$1"'
    done = subprocess.run(
        ["bash", "-c", script, "bash", filled(text, value)], capture_output=True, check=False
    )
    assert (done.stdout.decode(), done.stderr, os.listdir()) == (f"[{value}]", b"", [])


# Shell text, a value that it takes, what it then prints, and a word of the refusal of other values.
LIMITED = [
    ("echo $((@ + 1))", "41", "42", "whole number"),
    ("echo $[@ + 1]", "-1", "0", "whole number"),
    ("for ((i = 0; i < @; i++)); do printf .; done", "3", "...", "whole number"),
    ("if ((@ > 1)); then echo yes; fi", "2", "yes", "whole number"),
    ("[[ @ -gt 1 ]] && echo yes", "2", "yes", "whole number"),
    ('[[ 1 -lt "@" ]] && echo yes', "2", "yes", "whole number"),
    ("A=abc; echo ${A:@}", "1", "bc", "whole number"),
    ("A=(a b); echo ${A[@ + 0]}", "1", "b", "${...}"),
    ("A[@]=b; echo ${A[1]}", "1", "b", "arithmetic"),
    ("A=([@]=b); echo ${A[1]}", "1", "b", "arithmetic"),
    ("echo $(($(echo @) + 1))", "1", "2", "arithmetic"),
    ("let A=@; echo $A", "1", "1", "arithmetic"),
    ("declare -i A=@; echo $A", "1", "1", "arithmetic"),
    ("declare @=1; echo $A", "A", "1", "name"),
    ("printf -v @ 1; echo $A", "A", "1", "name"),
    ("read @ <<< 1; echo $A", "A", "1", "name"),
    ("[[ -v @ ]] && echo yes", "PATH", "yes", "name"),
    ('echo "${UNSET:-@}"', "a/b.c", "a/b.c", "${...}"),
    ("A=f.txt; echo ${A%.@}", "txt", "f", "${...}"),
    ("echo a >&@", "1", "a", "twice"),
    ("echo `echo \\`echo @\\``", "a", "a", "$(...)"),
    ("eval echo @", "a", "a", "again as code"),
    ("f() { eval echo @; }; f", "a", "a", "again as code"),
    ("case a in a) A=1 command eval echo @;; esac", "a", "a", "again as code"),
    ("trap 'echo @' EXIT", "a", "a", "again as code"),
    ("env bash -o pipefail -ec 'echo @'", "a", "a", "again as code"),
    ("echo echo @ | cat |\n /bin/sh", "a", "a", "again as code"),
    ("bash <<'EOF'\necho @\nEOF", "a", "a", "again as code"),
    ("cat <<EOF | bash\necho @\nEOF", "a", "a", "again as code"),
    ("for i in 1; do echo echo @; done | bash", "a", "a", "again as code"),
    ("bash <<< 'echo @'", "a", "a", "again as code"),
    (". <(echo echo @)", "a", "a", "again as code"),
    ("((echo @); echo b)", "a", "a\nb", "cannot be followed"),
]


@pytest.mark.parametrize(("text", "value", "printed", "reason"), LIMITED)
def test_where_bash_evaluates_only_harmless_values_stand(text, value, printed, reason):
    done = subprocess.run(["bash", "-c", filled(text, value)], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == printed
    for hostile in (HOSTILE, "a[$(touch x)]"):
        with pytest.raises(Problem) as caught:
            filled(text, hostile)
        assert reason in caught.value.message


@pytest.mark.parametrize(
    ("text", "value", "reason"),
    [
        ("echo $@", "a", "follows a `$`"),
        ('echo "\\@"', "a", "follows a backslash"),
        ("cat <<@\na\nb", "a", "fixed word"),
        ("echo $(($A@))", "1", "${NAME}"),
        ("cat <<-'EOF'\n@\nEOF", "a\n\tb", "Use << instead"),
        ("cat <<EOF\n@\nEOF", "\x01", "garbles"),
    ],
)
def test_places_that_cannot_be_made_exact_are_refused(text, value, reason):
    with pytest.raises(Problem) as caught:
        filled(text, value)
    assert reason in caught.value.message


def test_only_the_name_of_an_export_is_limited():
    template = Template("export {{name}}={{x}}", (), "command")
    assert template.fill(Copy({"name": "A", "x": "a b"})) == "export A='a b'"


def test_plain_values_leave_the_command_readable():
    assert filled("./bin/@ -n @ 'a @' {1..@}", "12") == "./bin/12 -n 12 'a 12' {1..12}"


def test_a_refusal_names_the_line_inside_a_script_and_the_copy():
    document = """\
        tasks:
          - sweep: {n: [1, 1.5]}
            command: |
              echo start
              echo $(( {{n}} * 2 ))
    """
    assert_refused(document, "run.yaml:5:", "{{n}}, which is '1.5',", "whole number", "the copy with n='1.5'")


def test_an_argument_that_is_a_shells_code_is_guarded_too():
    task = {"command": "sh", "sweep": {"x": [HOSTILE]}}
    assert_refused({"tasks": [task | {"arguments": ["-c", "echo {{x}}"]}]}, "arguments[1]", "again as code")
    assert len(tasks({"tasks": [task | {"arguments": ["-c", 'echo "$1"', "sh", "{{x}}"]}]})) == 1
