import re

from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.logs import unescape
from ucm.logger import escape
from ucm.logger.logger import MAX_TOKEN_CHARS


@given(st.text(st.characters(), max_size=100))
@example("")
@example("%")
@example("%41")
@example("a\n")
@example("\ud800")
@example("x total_tokens=9 [1,1][a.py:1,f]\r\n\x1b[0m")
def test_any_id_is_one_token_that_reads_back(text):
    token = escape(text)
    assert re.fullmatch(r"[!-~]+", token)
    assert not set(token) & set("=[]\"'\\<>")
    assert unescape(token) == text


def test_usual_ids_are_unchanged():
    assert escape("chatcmpl-9f3a_0.1:a/b") == "chatcmpl-9f3a_0.1:a/b"
    assert escape(17) == "17"


def test_huge_ids_are_cut_but_stay_distinct():
    first, second = (escape("x" * 100_000 + end) for end in "ab")
    assert len(first) == len(second) == MAX_TOKEN_CHARS
    assert first != second
