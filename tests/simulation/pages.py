"""The keys and bytes of the simulation's pages.

Every word of a page holds the page's number and its own position. So a misplaced byte shows, and
the remains of a page can be recognised in any file.
"""

import contextlib

import numpy as np

PAGE_SIZE, HEADS, ROW_WORDS = 16, 2, 16
PART_BYTES = PAGE_SIZE * ROW_WORDS * 8
_MARK = 0x5EEDED  # in the upper 24 bits. The page's number has the next 24, and the position 16.


def keys_of(pages):
    return [f"page {page:08}" for page in pages]


def content(pages):
    """An array of [tokens, HEADS, ROW_WORDS] words."""
    numbers = np.array(pages, np.int64)[:, None]
    words = _MARK << 40 | numbers << 16 | np.arange(PAGE_SIZE * HEADS * ROW_WORDS)
    return words.reshape(-1, HEADS, ROW_WORDS)


def pages_in(folder):
    """The pages of which a file has two words in a row. One alone may be a corrupted word."""
    found = set()
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            data = path.read_bytes()
            words = np.frombuffer(data, np.int64, len(data) // 8)
            words = words[:-1][words[1:] - 1 == words[:-1]]
            found.update(np.unique(words[words >> 40 == _MARK] >> 16 & 0xFFFFFF).tolist())
    return found
