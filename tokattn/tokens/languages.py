"""Counts the tokens that the same content takes in each language, under each tokenizer."""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokattn.errors import UserError, require_choice
from tokattn.tokens.corpus import corpus_files
from tokattn.tokens.text import read_lines
from tokattn.tokens.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]
DEFAULT_TOKENIZERS = ("gpt2", "cl100k_base", "o200k_base")
ENGLISH = ("en", "eng", "english")
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
BATCH_LINES = 10_000
CHECKED_LINES = 100  # how many of a file's first lines show its script, and whether it round-trips


def compare_tokenizers(
    corpus: str | Path = "sample",
    tokenizers: Sequence[str | Path] = DEFAULT_TOKENIZERS,
    english: str | None = None,
) -> "pd.DataFrame":
    """A row for each language and tokenizer. `english` names English's file, unless it is en.txt."""
    import pandas as pd

    files = corpus_files(corpus)
    return pd.DataFrame(count_rows(files, checked_names(tokenizers), english_of(files, english)))


def checked_names(tokenizers: Sequence[str | Path]) -> list[str]:
    listed = isinstance(tokenizers, Sequence) and not isinstance(tokenizers, str)
    if not (listed and tokenizers and all(isinstance(name, str | Path) for name in tokenizers)):
        raise UserError(f"tokenizers={tokenizers} must be a list of names, such as [gpt2,o200k_base]")
    return list(dict.fromkeys(map(str, tokenizers)))


def english_of(files: Mapping[str, Path], named: str | None) -> str | None:
    if named is not None:
        require_choice("english", named, files)
    return named or next((language for language in files if language.lower() in ENGLISH), None)


def count_rows(files: Mapping[str, Path], names: Sequence[str], english: str | None) -> Iterator[Row]:
    return with_gains(_counted(files, names, english))


def with_gains(rows: Iterable[Row]) -> Iterator[Row]:
    """A tokenizer's gain is over the one before it in the list, of those that could be loaded."""
    latest: dict[str, Row] = {}
    for row in rows:
        if row["status"] == "ok":
            before, latest[row["language"]] = latest.get(row["language"]), row
            row["gain_ratio"] = _ratio(before["tokens"], row["tokens"]) if before else None
            row["gain_over"] = before["tokenizer"] if before else None
        yield row


def _counted(files: Mapping[str, Path], names: Sequence[str], english: str | None) -> Iterator[Row]:
    languages = sorted(files, key=lambda language: language != english)
    sizes = {language: _size(files[language]) for language in languages}
    for name in names:
        try:
            tokenizer = load_tokenizer(name)
        except UserError as error:
            for language in languages:
                yield {"language": language, "tokenizer": name, "status": "skipped", "reason": str(error)}
            continue
        rows: dict[str, Row] = {}
        for language in languages:
            size, tokens = sizes[language], count_file(tokenizer, files[language])
            row = rows[language] = {"language": language, "tokenizer": name, "status": "ok", "tokens": tokens}
            row |= size | {
                "tokens_per_word": _ratio(tokens, size["words"]),
                "tokens_per_character": _ratio(tokens, size["characters"]),
                "english_ratio": _ratio(tokens, rows[english]["tokens"]) if english else None,
                "round_trip_share": _round_trip_share(tokenizer, files[language]),
            }
            yield row


def count_file(tokenizer: Tokenizer, path: Path) -> int:
    """Tokens summed by line. Line endings are not counted."""
    lines, total = read_lines(path), 0
    while batch := list(itertools.islice(lines, BATCH_LINES)):
        total += sum(tokenizer.count(batch))
    return total


def _ratio(top: int, bottom: int | None) -> float | None:
    return top / bottom if bottom else None


def _first_lines(path: Path) -> list[str]:
    return list(itertools.islice(filter(str.strip, read_lines(path)), CHECKED_LINES))


def _size(path: Path) -> Row:
    lines = words = characters = 0
    for line in read_lines(path):
        lines, words, characters = lines + 1, words + len(line.split()), characters + len(line)
    # Where a script puts no spaces between words, what lies between spaces is a clause.
    letters = [letter for line in _first_lines(path) for letter in line[:200] if letter.isalpha()]
    unspaced = sum(unicodedata.name(letter, "").startswith(UNSPACED) for letter in letters)
    return {"lines": lines, "words": None if 2 * unspaced > len(letters) else words, "characters": characters}


def _round_trip_share(tokenizer: Tokenizer, path: Path) -> float:
    """A tokenizer that drops what it does not know would otherwise look cheap."""
    lines = _first_lines(path)
    return sum(tokenizer.decode(tokenizer.encode(line)) == line for line in lines) / len(lines)
