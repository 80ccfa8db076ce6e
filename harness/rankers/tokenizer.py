"""Splits text in any script into BM25 terms."""

import string
import tomllib
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, pairwise
from pathlib import Path

import regex
import Stemmer

from harness._utils.values import suggest_name
from harness.core import InputError

# Part of the index cache key. Increment the first item whenever the terms of any text change.
TOKENIZER_VERSION = 2, Stemmer.version(), regex.__version__, unicodedata.unidata_version
_MAX_CACHED_CHUNKS = 2**20
_MAX_CACHED_BYTES = 32  # longer chunks rarely repeat
# ASCII punctuation that never belongs to a term. Splitting there first makes more chunks repeat.
_SEPARATORS = string.punctuation.encode().translate(None, b".'_")
_CHUNK_TABLE = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS)).lower()

# Line_Break=SA covers Thai, Lao, Khmer and Myanmar. Korean attaches particles to its words.
_UNSPACED = r"[\w&&[\p{Han}\p{Hiragana}\p{Katakana}ー〆\p{Bopomofo}\p{Hangul}\p{Yi}\p{lb=SA}]]"
_SPACED = rf"[[\w\p{{N}}]--{_UNSPACED}]"  # in `regex`, \w includes combining marks
_TOKEN = regex.compile(
    rf"((?:{_UNSPACED}\p{{M}}*)+)"
    rf"|({_SPACED}+(?:(?<=\d)\.\d{_SPACED}*)*)(?:['\u2019]s(?!{_SPACED}))?",
    regex.VERSION1,
)
_UNSPACED_RUN = regex.compile(f"{_UNSPACED}+", regex.VERSION1)
_CHARACTER = regex.compile(r".\p{M}*")
_IGNORED = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}--\u200b]"  # a zero-width space separates words
    r"|[\p{Mn}&&[\u0591-\u05c7\u064b-\u0652\u0670]]|\u0640"  # optional in Hebrew and Arabic
    r"|(?<=i)\u0307",  # left by case folding of the Turkish dotted capital I
    regex.VERSION1,
)


class Tokenizer[Term](dict[bytes, tuple[Term, ...]]):
    """Also a cache from a chunk of text to its terms, so that a repeated word costs one lookup."""

    def __init__(self, language: str, encode_term: Callable[[str], Term]) -> None:
        language, valid_languages = language.lower(), ["none", *Stemmer.algorithms()]
        if language not in valid_languages:
            raise InputError(
                f"unknown language '{language}'. {suggest_name(language, valid_languages)}"
            )
        self._stem = str if language == "none" else Stemmer.Stemmer(language, 0).stemWord
        self._stopwords = _load_stopwords(language)
        self._encode_term = encode_term

    def tokenize_text(self, text: str) -> list[Term]:
        chunks = text.encode(errors="replace").translate(_CHUNK_TABLE).replace(b". ", b" ").split()
        return list(chain.from_iterable(map(self.__getitem__, chunks)))

    def __missing__(self, chunk: bytes) -> tuple[Term, ...]:
        text = chunk.decode()
        words = (text,) if chunk.isalnum() else _iter_words(_normalize_text(text))
        terms = tuple([self._encode_term(self._stem(w)) for w in words if w not in self._stopwords])
        if len(chunk) <= _MAX_CACHED_BYTES and len(self) < _MAX_CACHED_CHUNKS:
            self[chunk] = terms
        return terms


def count_words(text: str) -> int:
    """In a script without spaces, two characters count as one word."""
    if text.isascii() or not (runs := _UNSPACED_RUN.findall(text)):
        return len(text.split())
    other_parts = _UNSPACED_RUN.sub(" ", text).split()
    spaced_count = sum(any(map(str.isalnum, part)) for part in other_parts)
    return spaced_count + sum((len(run) + 1) // 2 for run in runs)


@cache
def _load_stopwords(language: str) -> frozenset[str]:
    lists = tomllib.loads(Path(__file__).with_name("stopwords.toml").read_text(encoding="utf-8"))
    return frozenset(map(_normalize_text, lists.get(language, "").split()))


def _normalize_text(text: str) -> str:
    if text.isascii():
        return text.lower()
    # NFKC would turn a trademark sign into letters of the preceding word.
    folded = unicodedata.normalize("NFKC", text.replace("™", " ")).casefold()
    return unicodedata.normalize("NFC", _IGNORED.sub("", folded))


def _iter_words(text: str) -> Iterator[str]:
    """A run in a script without spaces yields its characters and their bigrams."""
    for unspaced_run, word in _TOKEN.findall(text):
        if word:
            yield word
        else:
            characters = _CHARACTER.findall(unspaced_run)
            yield from characters
            yield from map("".join, pairwise(characters))
