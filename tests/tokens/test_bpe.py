import itertools
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokattn import UserError, load_tokenizer, train_bpe
from tokattn.tokens import bpe, text

STORY = text.SAMPLES / "story.txt"


def merged(word, left, right):
    out = []
    for piece in word:
        if out and (out[-1], piece) == (left, right):
            out[-1] = left + right
        else:
            out.append(piece)
    return out


def require_textbook(path, unit, vocab_size):
    """Counts every pair, merges the commonest, and repeats. Of equally common pairs, any is right."""
    trained, whole = train_bpe(path, vocab_size, unit, progress=False), path.read_text("utf-8").rstrip()
    spell = (
        (lambda word: [bytes([b]) for b in word.encode()])
        if unit == "bytes"
        else lambda w: [*map(str.encode, w)]
    )
    words = [spell(word) for word in re.findall(r"'s| ?[^\W\d]+| ?[^\s\w]+|\s+(?!\S)|\s+", whole)]
    stages = [list(itertools.chain(*words))]
    for merge in trained.merges:
        pairs = Counter(pair for word in words for pair in itertools.pairwise(word))
        assert merge.count == pairs[merge.left, merge.right] == max(pairs.values())
        words = [merged(word, merge.left, merge.right) for word in words]
        stages.append(list(itertools.chain(*words)))
        assert merge.tokens == len(stages[-1])
    assert trained.vocab_size == vocab_size or all(len(word) == 1 for word in words)
    assert [trained.token_bytes(token) for token in trained.encode(whole)] == stages[-1]
    assert trained.regroupings(whole) == dict(enumerate(stages))
    assert (trained.text_bytes, trained.text_units) == (len(whole.encode()), len(stages[0]))


@pytest.mark.parametrize(("unit", "vocab_size"), [("bytes", 350), ("characters", 130)])
def test_merges_are_the_textbooks_on_prose(unit, vocab_size, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 7)  # so that there are many seams
    require_textbook(STORY, unit, vocab_size)


@settings(max_examples=60)
@given(st.text("aaabé猫  \n.", max_size=60).filter(str.strip), st.sampled_from(bpe.UNITS))
def test_merges_are_the_textbooks_where_pairs_overlap(tmp_path_factory, contents, unit):
    (path := tmp_path_factory.getbasetemp() / "pairs.txt").write_text(contents, "utf-8")
    require_textbook(path, unit, 300)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bpe")
    for unit in bpe.UNITS:
        train_bpe(STORY, 400, unit, progress=False).save(folder / f"{unit}.json")
    return {unit: load_tokenizer(folder / f"{unit}.json") for unit in bpe.UNITS}


@given(st.text())
def test_byte_level_round_trips_any_text(saved, anything):
    tokenizer = saved["bytes"]
    ids = tokenizer.encode(anything)
    assert tokenizer.decode(ids) == b"".join(map(tokenizer.token_bytes, ids)).decode() == anything


def test_an_unseen_character_is_unknown_rather_than_dropped(saved):
    tokenizer = saved["characters"]
    assert tokenizer.decode(tokenizer.encode("the  mill\n猫")) == "the  mill\n<unk>"


def test_bad_input_is_refused(tmp_path, monkeypatch):
    (tmp_path / "blank.txt").write_text(" \n\n")
    (tmp_path / "late.txt").write_bytes(b"fine " * 20_000 + b"\xff")
    (tmp_path / "word.txt").write_text("x" * (bpe.MAX_WORD_UNITS + 1))
    cases = {
        (STORY, 255): "at least 256",
        (STORY, 5, "characters"): "cannot hold the characters",
        (STORY, 10**7): "over the limit",
        (STORY, 300, "words"): "unknown unit",
        (tmp_path / "blank.txt", 300): "holds no text",
        (tmp_path / "late.txt", 300): r"late\.txt is not UTF-8",
        (tmp_path / "word.txt", 300): "has a word over",
    }
    for arguments, reason in cases.items():
        with pytest.raises(UserError, match=reason):
            train_bpe(*arguments, progress=False)
    monkeypatch.setattr(bpe, "MEMORY_PER_BYTE", 10**15)
    with pytest.raises(UserError, match="more distinct words than"):
        train_bpe(STORY, 300, progress=False)
