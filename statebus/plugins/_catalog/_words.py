"""Text as the terms that an index holds, and the snippet that shows where a query matched.

The splitting is done here and not by the database, so that SQLite and PostgreSQL find the same
messages, and so that no character of a query reaches either as syntax. A term is a word without
its case and accents. Scripts that put no spaces between words give every run of one, two and three
characters instead.
"""

import bisect
import functools
import re
import unicodedata
from collections.abc import Callable, Iterator

from statebus.plugins._catalog._values import digest

# Thai and Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u1049\u1780-\u17d3\u3005-\u3007\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af\uac00-\ud7a3"
)
# To `\w`, the vowel signs of India's scripts are not letters.
_LETTER = f"(?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])"
_ACCENTS = "[\u0300-\u036f\u0591-\u05bd\u064b-\u0652\u00ad]"
_ESCAPE = r"\\(?:u([0-9a-fA-F]{4})|[nrt\\])"
_ASCII_WORDS = bytes(c if chr(c).isalnum() else 32 for c in range(128)).lower().ljust(256)

_LONGEST_WORD = 64
#: Text is split this many characters at a time, so that the event loop's thread gets its turns.
_CHUNK = 16_000
#: A tsvector holds 1 MB of terms. Splitting ends with the chunk that passes this many bytes.
_MOST_BYTES = 600_000
_SNIPPET, _BEFORE_MATCH = 160, 50

# The patterns take a while to compile, and most programs that import plugins never need them.
_pattern: Callable[[str], re.Pattern[str]] = functools.cache(re.compile)


def index_terms(text: str) -> set[str]:
    """Return the terms by which a text can be found."""
    terms: set[str] = set()
    size = 0
    for chunk in _chunks(text):
        new = _terms(chunk, every_length=True)
        if (unescaped := _unescaped(chunk)) != chunk:
            new |= _terms(unescaped, every_length=True)
        if len(text) <= _CHUNK:
            return new
        size += len("".join(new - terms).encode())
        terms |= new
        if size > _MOST_BYTES:
            break
    return terms


def query_terms(query: str) -> set[str]:
    """Return the terms that a text must have to match."""
    return _terms(query, every_length=False)


@functools.lru_cache(maxsize=1024)
def facet(kind: str, name: str) -> str:
    """Return a term that stands for a role or a tool. No text gives one like it."""
    return f"§{digest(f'{kind} {name}')[:12]}"


def snippet(text: str, terms: set[str]) -> str:
    """Return one line of the text around the first place that has the longest of the terms."""
    term = max(sorted(terms), key=len)
    is_unspaced = _pattern(f"[{_UNSPACED}]").match(term)
    wanted = re.compile(term if is_unspaced else f"(?<![a-z0-9]){term}(?![a-z0-9])")
    for number, chunk in enumerate(_chunks(text)):
        for shown in (chunk, _unescaped(chunk)):
            if found := wanted.search(_folded(shown)):
                line = _around(shown, found.start())
                return line if not number or line.startswith("…") else f"…{line}"
    return _around(text[:_CHUNK], 0)


def _around(text: str, folded_place: int) -> str:
    place = bisect.bisect_left(range(len(text)), folded_place, key=lambda n: len(_folded(text[:n])))
    start = max(min(place - _BEFORE_MATCH, len(text) - _SNIPPET), 0)
    end = start + _SNIPPET
    return "…" * (start > 0) + " ".join(text[start:end].split()) + "…" * (end < len(text))


def _terms(text: str, every_length: bool) -> set[str]:
    terms = set()
    if text.isascii():
        words = text.encode().translate(_ASCII_WORDS).decode().split()
    else:
        text = _folded(text)
        words = _pattern(f"{_LETTER}+").findall(text)
        for run in _pattern(f"[{_UNSPACED}]+").findall(text):
            for length in (1, 2, 3) if every_length else (min(len(run), 3),):
                terms.update([run[n : n + length] for n in range(len(run) - length + 1)])
    if words and max(map(len, words)) > _LONGEST_WORD:
        words = [word if len(word) <= _LONGEST_WORD else digest(word) for word in words]
    return terms.union(words)


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _pattern(_ACCENTS).sub("", apart))


def _unescaped(text: str) -> str:
    """Undo JSON's escapes, which in a tool's arguments or result would hide words."""
    if "\\" not in text or '"' not in text:
        return text
    plain = _pattern(_ESCAPE).sub(lambda found: chr(int(found[1] or "20", 16) or 32), text)
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _chunks(text: str) -> Iterator[str]:
    """Cut at a space if one is near, and else let the pieces overlap by a word's length."""
    start = 0
    while len(text) - start > _CHUNK:
        end = start + _CHUNK
        space = text.rfind(" ", end - 1000, end)
        yield text[start : end if space < 0 else space]
        start = end - _LONGEST_WORD if space < 0 else space
    yield text[start:]
