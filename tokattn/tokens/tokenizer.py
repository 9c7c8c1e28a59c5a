"""One interface over tiktoken's encodings and Hugging Face's `tokenizer.json` files."""

import abc
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import tiktoken
import tokenizers

from tokattn import hub
from tokattn.errors import UserError, first_line
from tokattn.tokens.text import read_text

FILE = "tokenizer.json"
GPT2 = "openai-community/gpt2"  # `gpt2` is the vocabulary that lies beside these weights
PIECE_CHARACTERS, BATCH_PIECES = 10_000, 100
LINE_START = re.compile(r"(?<=\S\n)\w")
MAX_BLANKS = 500_000  # a million in a row overflow the stack of tiktoken's pattern
MARKS = {" ": "␣", "\n": "↵", "\t": "⇥"}

# Byte-level vocabularies spell a visible byte as itself, and the others as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)), 0x100)
}


class Tokenizer(abc.ABC):
    """Adds no special tokens, and reads their spellings, such as `<|endoftext|>`, as plain text."""

    name: str
    vocab_size: int  # the highest id, plus one

    def __repr__(self) -> str:
        return f"<Tokenizer {self.name}: {self.vocab_size:,} tokens>"

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def encode_prompt(self, text: str) -> list[int]:
        """As a model was trained to read it: with any start token, and special tokens read as such."""
        return self.encode(text)

    @abc.abstractmethod
    def count(self, texts: Sequence[str]) -> list[int]:
        """The number of tokens in each text."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be only part of a character."""


class Tiktoken(Tokenizer):
    def __init__(self, encoding: tiktoken.Encoding) -> None:
        self.name, self.vocab_size, self.backend = encoding.name, encoding.n_vocab, encoding

    def encode(self, text: str) -> list[int]:
        return self.backend.encode_ordinary(self._checked(text))

    def count(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.backend.encode_ordinary_batch([*map(self._checked, _listed(texts))])))

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        try:
            return self.backend.decode_single_token_bytes(int(token))
        except (KeyError, OverflowError) as error:
            raise UserError(f"{self.name} has no token {token}") from error

    def _checked(self, text: str) -> str:
        if len(text) > MAX_BLANKS and any(len(run) > MAX_BLANKS for run in re.findall(r"\s+", text)):
            raise UserError(f"{self.name} cannot cut over {MAX_BLANKS:,} blanks in a row: remove them")
        return text


class HuggingFace(Tokenizer):
    def __init__(self, name: str, backend: tokenizers.Tokenizer) -> None:
        # A file may ask for any of these, and each would change the counts.
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, tokenizers.models.BPE):
            backend.model.dropout = None
        backend.encode_special_tokens = True
        self.name, self.backend = name, backend
        self.vocab_size = max(backend.get_vocab().values(), default=-1) + 1
        self._added = set(backend.get_added_tokens_decoder())
        self._decoders = repr(backend.decoder)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        pieces = self._pieces(text)
        while batch := list(itertools.islice(pieces, BATCH_PIECES)):
            for encoded in self.backend.encode_batch_fast(batch, add_special_tokens=False):
                ids += encoded.ids
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        return self._for_prompts.encode(text).ids

    @functools.cached_property
    def _for_prompts(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.backend.to_str())  # a copy reads special tokens again

    def _pieces(self, text: str) -> Iterator[str]:
        """Whole, a long text gets one core and 100 times its size. So cut it, where no token changes."""
        start, at = 0, PIECE_CHARACTERS
        while self.backend.pre_tokenizer and (found := LINE_START.search(text, at)):
            cut = found.start()
            sides = [text[cut - 200 : cut], text[cut : cut + 200]]
            left, right, both = self.backend.encode_batch_fast(
                [*sides, "".join(sides)], add_special_tokens=False
            )
            if left.ids + right.ids == both.ids:
                yield text[start:cut]
                start = cut
            at = cut + PIECE_CHARACTERS
        yield text[start:]

    def count(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.backend.encode_batch_fast(_listed(texts), add_special_tokens=False)))

    def decode(self, ids: Sequence[int]) -> str:
        for token in set(map(int, ids)):  # the library would skip an unknown id in silence
            self._spelling(token)
        return self.backend.decode(list(map(int, ids)), skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        spelling = self._spelling(int(token))
        if int(token) in self._added:
            return spelling.encode()
        if "ByteLevel" in self._decoders and BYTE_OF.keys() >= set(spelling):
            return bytes(BYTE_OF[character] for character in spelling)
        if "ByteFallback" in self._decoders and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return (spelling.replace("▁", " ") if "▁" in self._decoders else spelling).encode()

    def save(self, path: str | Path) -> None:
        Path(path).expanduser().write_text(self.backend.to_str(), "utf-8")

    def _spelling(self, token: int) -> str:
        if not 0 <= token < self.vocab_size or (spelling := self.backend.id_to_token(token)) is None:
            raise UserError(f"{self.name} has no token {token}")
        return spelling


def _listed(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise UserError("count takes a list of texts: write count([text])")
    return list(texts)


def shown(token: bytes) -> str:
    """A token as people read it. A byte that is not part of a whole, visible character looks like ‹E4›."""

    def one(character: str) -> str:
        if character in MARKS or character.isprintable():
            return MARKS.get(character, character)
        return "".join(f"‹{byte:02X}›" for byte in character.encode(errors="surrogateescape"))

    return "".join(map(one, token.decode(errors="surrogateescape")))


def built_in() -> list[str]:
    return [*tiktoken.list_encoding_names(), "bytes"]


def local_file(name: str | Path) -> Path | None:
    """The file on this machine that a tokenizer's name stands for, if there is one."""
    if str(name) in built_in():
        return None
    path = Path(name).expanduser()
    return path / FILE if path.is_dir() else path if path.exists() else None


def kept_tokenizer(name: str) -> Tokenizer:
    """Read once, and again only if its file changes."""
    file = local_file(name)
    return _kept(name, file and file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=4)
def _kept(name: str, changed: int | None) -> Tokenizer:
    return load_tokenizer(name)


def load_tokenizer(name: str | Path) -> Tokenizer:
    """A tiktoken encoding or `bytes`, a `tokenizer.json` or its folder, or a hub id, in that order."""
    name = str(name)
    if name == "bytes":
        ranks = {bytes([byte]): byte for byte in range(256)}
        return Tiktoken(tiktoken.Encoding(name, pat_str="(?s).", mergeable_ranks=ranks, special_tokens={}))
    if name in built_in() and name != "gpt2":
        try:
            return Tiktoken(tiktoken.get_encoding(name))
        except (OSError, ValueError) as error:
            raise UserError(
                f"tokenizer {name} could not be downloaded ({type(error).__name__}): "
                "connect, or set TIKTOKEN_CACHE_DIR to a folder that holds it"
            ) from error
    path = local_file(name) or _download(GPT2 if name == "gpt2" else name)
    if not path.is_file():
        raise UserError(f"{name} holds no {FILE}: name a tokenizer that has one")
    contents = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(contents)
    except Exception as error:  # the library has no class of its own
        raise UserError(f"{path} is not a {FILE} ({first_line(error):.120}): name one that is") from error
    return HuggingFace(name, backend)


def _download(hub_id: str) -> Path:
    # Anything that looks like a path stays on this machine.
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", hub_id):
        known = ", ".join(built_in())
        raise UserError(
            f"tokenizer {hub_id!r} is not a file, a folder, a hub id (owner/name) or one of {known}"
        )
    from huggingface_hub import errors, utils

    try:
        with utils.disable_progress_bars():
            # Offline, hf_hub_download would retry for half a minute.
            return (hub.snapshot(hub_id, [FILE]) / FILE).resolve(strict=True)
    except (OSError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise UserError(
            f"tokenizer {hub_id} could not be downloaded ({type(error).__name__}): "
            f"check the name and the connection, or name a {FILE} on this machine"
        ) from error
