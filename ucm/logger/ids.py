"""Client-supplied text as one token of a log line."""

from __future__ import annotations

import hashlib
import re
from urllib.parse import quote, unquote

# A pipe keeps a write whole only up to 4,096 bytes, and all ranks share one stdout.
MAX_TOKEN_CHARS = 2048

_EMPTY = "%"
_CUT = "%~"
_PUNCTUATION = ":/@+,"
_PLAIN = re.compile(rf"[A-Za-z0-9_.~{_PUNCTUATION}-]{{1,{MAX_TOKEN_CHARS}}}")


def escape(text: object) -> str:
    """Percent-encodes `text` into printable ASCII with no blank, quote, bracket or `=`.

    The result is never empty. One longer than `MAX_TOKEN_CHARS` is cut and ends in a hash of the
    whole, so different texts still give different tokens.
    """
    plain = str(text)
    if _PLAIN.fullmatch(plain):
        return plain
    token = quote(plain, safe=_PUNCTUATION, errors="surrogatepass") or _EMPTY
    if len(token) <= MAX_TOKEN_CHARS:
        return token
    ending = _CUT + hashlib.blake2b(token.encode(), digest_size=8).hexdigest()
    return token[: MAX_TOKEN_CHARS - len(ending)] + ending


def unescape(token: str) -> str:
    """The text that `escape` was given, unless it was cut. Accepts any string."""
    if token == _EMPTY:
        return ""
    try:
        return unquote(token, errors="surrogatepass")
    except UnicodeDecodeError:
        return unquote(token, errors="replace")
