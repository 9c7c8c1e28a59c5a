import json
import shutil

import pytest
import tiktoken
import tokenizers
from support import outside_data
from tokenizers import decoders, models, normalizers, processors

from tokattn import UserError, compare_tokenizers, load_tokenizer, train_bpe
from tokattn.tokens import tokenizer as module
from tokattn.tokens.text import SAMPLES
from tokattn.tokens.tokenizer import shown

AWKWARD = '=1, "a" <script> ${x} <|endoftext|> 猫\t\n'
OPENAI = ["cl100k_base", "o200k_base"]


@pytest.fixture
def vocabularies(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "TIKTOKEN_CACHE_DIR", str(shutil.copytree(outside_data("tiktoken"), tmp_path / "cache"))
    )


def require_plain_and_lossless(tokenizer):
    ids = tokenizer.encode(AWKWARD)
    assert tokenizer.decode(ids) == b"".join(map(tokenizer.token_bytes, ids)).decode() == AWKWARD
    assert len(tokenizer.encode("<|endoftext|>")) > 1
    assert tokenizer.count([AWKWARD, ""]) == [len(ids), 0]
    for outside in (-1, tokenizer.vocab_size):
        with pytest.raises(UserError, match="has no token"):
            tokenizer.decode([outside])


@pytest.mark.parametrize("name", ["bytes", *OPENAI])
def test_encodings_keep_text_as_text(name, vocabularies):
    require_plain_and_lossless(load_tokenizer(name))


@pytest.mark.hub
def test_gpt2_from_the_hub():
    try:
        tokenizer = load_tokenizer("gpt2")
    except UserError as error:
        pytest.skip(str(error))
    require_plain_and_lossless(tokenizer)
    assert (tokenizer.vocab_size, tokenizer.encode("hello world")) == (50257, [31373, 995])


def test_a_files_padding_truncation_dropout_and_special_tokens_do_not_change_counts(tmp_path):
    trained = train_bpe(SAMPLES / "story.txt", 400, progress=False)
    texts = ["the wheel and the water " * 9, AWKWARD]
    backend = tokenizers.Tokenizer.from_str(trained.backend.to_str())
    backend.add_special_tokens(["<|endoftext|>"])
    backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 400)]
    )
    backend.enable_truncation(4)
    backend.enable_padding(length=100)
    backend.model.dropout = 0.9
    backend.save(str(tmp_path / "tokenizer.json"))
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        assert load_tokenizer(name).count(texts) == trained.count(texts)
        require_plain_and_lossless(load_tokenizer(name))


def test_sentencepiece_spellings_become_bytes(tmp_path):
    backend = tokenizers.Tokenizer(
        models.BPE({"a": 0, "▁": 1, "<0xC3>": 2, "<0xA9>": 3}, [], byte_fallback=True)
    )
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.token_bytes(token) for token in tokenizer.encode("a é")] == [
        b"a",
        b" ",
        b"\xc3",
        b"\xa9",
    ]


def test_a_run_of_blanks_that_would_crash_tiktoken_is_refused(vocabularies):
    tokenizer = load_tokenizer("o200k_base")
    assert tokenizer.count([" " * 500_000 + "a"])[0] > 0
    with pytest.raises(UserError, match="blanks in a row"):
        tokenizer.count([" " * 2_000_000 + "a"])


def test_part_of_a_character_is_shown_as_bytes():
    assert shown(" 猫\n".encode() + "猫".encode()[:2]) == "␣猫↵‹E7›‹8C›"
    assert shown("\x1b\u202e".encode()) == "‹1B›‹E2›‹80›‹AE›"


def test_what_cannot_be_loaded_says_why(tmp_path, monkeypatch):
    def unreachable(name):
        raise ConnectionError

    monkeypatch.setattr(tiktoken, "get_encoding", unreachable)
    (tmp_path / "other.json").write_text("{}")
    reasons = {
        "p50k_base": "could not be downloaded",
        "cl100k": "or one of .*cl100k_base",
        "missing/tokenizer.json": "is not a file",
        tmp_path: "holds no tokenizer.json",
        tmp_path / "other.json": "is not a tokenizer.json",
    }
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=reason):
            load_tokenizer(name)


@pytest.mark.parametrize("corpus", ["ntrex", "udhr"])
def test_counts_equal_the_reference_on_public_corpora(corpus, vocabularies):
    expected = json.loads(outside_data("parallel-expected.json").read_text())[corpus]
    table = compare_tokenizers(outside_data(f"parallel/{corpus}"), OPENAI)
    assert table.pivot(index="language", columns="tokenizer", values="tokens").to_dict("index") == expected


def test_counts_equal_the_reference_on_openais_samples(vocabularies, tmp_path):
    samples = json.loads(outside_data("gpt4o-language-samples.json").read_text("utf-8"))
    for sample in samples:
        (tmp_path / f"{sample['language']}.txt").write_text(sample["text"], "utf-8")
    table = compare_tokenizers(tmp_path, OPENAI)
    counts = table.pivot(index="language", columns="tokenizer", values="tokens").to_dict("index")
    assert counts == {sample["language"]: sample["measured"] for sample in samples}
    assert set(table[table.language == "English"].english_ratio) == {1}


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_a_long_text_gets_the_ids_that_it_gets_whole(kind, monkeypatch):
    monkeypatch.setattr(module, "PIECE_CHARACTERS", 300)
    text = (SAMPLES / "story.txt").read_text("utf-8").replace("\n\n", "\n") * 3
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    options = {"add_prefix_space": False} if kind == "ByteLevel" else {}
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)(**options)
    backend.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=400, show_progress=False))
    ours = module.HuggingFace(kind, backend)
    assert ours.encode(text) == backend.encode(text).ids
    # Metaspace would mark each piece's start as a word's.
    assert (len(list(ours._pieces(text))) > 1) == (kind == "ByteLevel")
