"""Byte-pair encoding: the `tokenizers` library learns the merges, and this file recounts what each did."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import tokenizers
from rich.console import Console
from rich.progress import Progress
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokattn.errors import UserError, require_choice, require_count
from tokattn.tokens.text import WORD_END, read_blocks
from tokattn.tokens.tokenizer import BYTE_OF, HuggingFace

UNITS = ("bytes", "characters")
UNKNOWN = "<unk>"
# No token crosses a word. These are GPT-2's words, except that a combining mark stays with its letter.
WORD = r"'(?:[sdmt]|ll|ve|re)| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
MAX_VOCAB_SIZE = 1_000_000
MAX_FILE_BYTES = 2 * 10**9  # the library counts pairs in 32 bits
MAX_WORD_UNITS = 100_000  # a merge rewrites a word in time that grows with its square
MEMORY_PER_BYTE = 130  # what the library's trainer takes for each byte of each distinct word, in either unit


@dataclass(frozen=True)
class Merge:
    left: bytes
    right: bytes
    count: int  # times the pair stood side by side: "aaa" holds (a, a) twice
    tokens: int  # in the training text, after this merge


class Bpe(HuggingFace):
    """A trained tokenizer, with the history of its training."""

    def __init__(self, backend: tokenizers.Tokenizer, words: Counter[str], text_bytes: int) -> None:
        super().__init__("bpe", backend)
        model = json.loads(backend.to_str())["model"]
        self._ids: dict[str, int] = model["vocab"]
        self._pairs = [(left, right) for left, right in model["merges"]]
        self.text_bytes = text_bytes
        self.text_units = sum(len(word) * count for word, count in words.items())
        self.alphabet_size = self.vocab_size - len(self._pairs)
        self.merges = list(self._recount(words))

    def regroupings(self, text: str) -> dict[int, list[bytes]]:
        """The text's tokens before any merge (0), and after each merge that changes them."""
        words = _words(self.backend, text)
        # A token of the finished text was built by its own merge, and by those of its two parts.
        steps = {left + right: step for step, (left, right) in enumerate(self._pairs, 1)}
        used, waiting = {0}, [token.value for word in words for token in self.backend.model.tokenize(word)]
        while waiting:
            if step := steps.get(waiting.pop()):
                used.add(step)
                waiting += self._pairs[step - 1]
        stages = ((step, self._after(step)) for step in sorted(used))
        return {
            step: [self.token_bytes(token.id) for word in words for token in model.tokenize(word)]
            for step, model in stages
        }

    def _after(self, steps: int) -> models.BPE:
        return models.BPE(self._ids, self._pairs[:steps], unk_token=self.backend.model.unk_token)

    def _recount(self, words: Counter[str]) -> Iterator[Merge]:
        """The library keeps no counts. Undoing the merges of the finished text, last first, gives them."""
        made: Counter[str] = Counter()
        model = self.backend.model
        for word, count in words.items():
            for token in model.tokenize(word):
                made[token.value] += count
        for left, right in reversed(self._pairs):
            made[left] += made[left + right]
            made[right] += made[left + right]
        tokens = self.text_units
        for step, (left, right) in enumerate(self._pairs):
            tokens -= made[left + right]
            count = made[left + right] + (self._overlaps(words, left, step) if left == right else 0)
            yield Merge(self.token_bytes(self._ids[left]), self.token_bytes(self._ids[right]), count, tokens)

    def _overlaps(self, words: Counter[str], symbol: str, step: int) -> int:
        """Pairs of a doubled symbol that were counted but not merged, since they overlap one that was."""
        triple = symbol * 3
        if not (holders := [word for word in words if triple in word]):
            return 0
        model = self._after(step)
        return sum(
            words[word] * ((len(list(run)) - 1) // 2)
            for word in holders
            for value, run in itertools.groupby(token.value for token in model.tokenize(word))
            if value == symbol
        )


def require_settings(vocab_size: int, unit: str) -> None:
    require_choice("unit", unit, UNITS)
    require_count(vocab_size=vocab_size)
    if vocab_size > MAX_VOCAB_SIZE:
        raise UserError(f"vocab_size={vocab_size} is over the limit of {MAX_VOCAB_SIZE:,}")


def require_file(path: str | Path) -> int:
    """Gives its size in bytes."""
    if next(read_blocks(path), None) is None:
        raise UserError(f"{path} holds no text: name a file that does")
    if (size := Path(path).expanduser().stat().st_size) > MAX_FILE_BYTES:
        raise UserError(f"{path} holds over {MAX_FILE_BYTES:,} bytes: train on a part of it")
    return size


def train_bpe(path: str | Path, vocab_size: int, unit: str = "bytes", *, progress: bool = True) -> Bpe:
    """Learns merges from a text file until the vocabulary has this size, or no pair is left."""
    require_settings(vocab_size, unit)
    size = require_file(path)
    backend = _untrained(unit)
    with Progress(console=Console(stderr=True), disable=not progress) as bar:

        def blocks(description: str) -> Iterator[str]:
            task = bar.add_task(description, total=size)
            for block in read_blocks(path):
                yield block
                bar.advance(task, len(block.encode()))
            bar.update(task, completed=size)

        words = _count_words(backend, blocks("counting words"), path, unit)
        alphabet = set(BYTE_OF) if unit == "bytes" else {UNKNOWN, *itertools.chain.from_iterable(words)}
        if vocab_size < len(alphabet):
            raise UserError(f"vocab_size={vocab_size} cannot hold the {unit}: use at least {len(alphabet)}")
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            initial_alphabet=list(alphabet - {UNKNOWN}),
            special_tokens=list(alphabet & {UNKNOWN}),
            show_progress=False,
        )

        def fed() -> Iterator[str]:
            yield from blocks("feeding the trainer")
            bar.add_task("learning merges", total=None)

        backend.train_from_iterator(fed(), trainer)
        trained = Bpe(backend, words, sum(_bytes(word, unit) * count for word, count in words.items()))
        bar.update(bar.task_ids[-1], total=1, completed=1)
    return trained


def _untrained(unit: str) -> tokenizers.Tokenizer:
    split = pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
    if unit == "characters":
        backend = tokenizers.Tokenizer(models.BPE(unk_token=UNKNOWN))
        backend.pre_tokenizer, backend.decoder = split, decoders.Fuse()
    else:
        backend = tokenizers.Tokenizer(models.BPE())
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([split, spell]), decoders.ByteLevel()
    return backend


def _words(backend: tokenizers.Tokenizer, text: str) -> list[str]:
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]


def _bytes(word: str, unit: str) -> int:
    return len(word) if unit == "bytes" else len(word.encode())


def _count_words(
    backend: tokenizers.Tokenizer, blocks: Iterator[str], path: str | Path, unit: str
) -> Counter[str]:
    words: Counter[str] = Counter()
    distinct_bytes, free = 0, psutil.virtual_memory().available
    # The library's splitting is slow, so it sees each stretch between spaces once in 256 blocks.
    while stretches := Counter(
        itertools.chain.from_iterable(map(WORD_END.split, itertools.islice(blocks, 256)))
    ):
        for stretch, count in stretches.items():
            for word in _words(backend, stretch):
                if word not in words:
                    distinct_bytes += _bytes(word, unit)
                    if len(word) > MAX_WORD_UNITS:
                        raise UserError(f"{path} has a word over {MAX_WORD_UNITS:,} long: break it up")
                words[word] += count
        if distinct_bytes * MEMORY_PER_BYTE > free:
            raise UserError(
                f"{path} has more distinct words than {free / 1e9:.1f} GB of free memory can train on: "
                "train on a part of it"
            )
    return words
