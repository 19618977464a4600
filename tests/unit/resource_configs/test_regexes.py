"""Regular expressions are compiled when they are first used."""

import re

import pytest

from resource_configs.regexes import regex


def test_it_answers_as_the_compiled_expression_does():
    words = regex(r"(?P<word>[a-z]+)", re.IGNORECASE)
    assert words.findall("Ab, c") == ["Ab", "c"]
    assert (words.pattern, words.groupindex) == ("(?P<word>[a-z]+)", {"word": 1})
    assert regex(rb"\d").sub(b"0", b"a12") == b"a00"


def test_nothing_is_compiled_before_that():
    unbalanced = regex("(")
    assert unbalanced.pattern == "("
    with pytest.raises(re.error):
        unbalanced.search("")
