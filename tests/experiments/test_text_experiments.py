"""bpe, tokenizers and embedding, through the runner."""

import html
import json
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support import RECORDED

import tokattn
from tokattn import UserError
from tokattn.attention.positions import Span
from tokattn.embeddings import order, vectors
from tokattn.model.source import find
from tokattn.report import files
from tokattn.tokens import given
from tokattn.tokens.text import SAMPLES

AWKWARD = "=A1, \"zebra\" 'b' <script>x</script> ${oc.env:HOME} \\${y} <|endoftext|> ¿猫?"
MICRO = {"vocab_size": 256, "d_model": 32, "heads": 4, "kv_heads": 2, "mlp_dim": 16}
SMALL = ["model=tiny", *(f"model.{key}={value}" for key, value in MICRO.items())]


@pytest.fixture
def undrawn(monkeypatch):
    """Saving figures is most of a small run's time."""
    monkeypatch.setattr(files, "write", lambda *arguments: None)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The recorded GPT-2, with a vocabulary trained here."""
    folder = shutil.copytree(RECORDED / "gpt2", tmp_path_factory.mktemp("model") / "gpt2")
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokattn.train_bpe(SAMPLES / "story.txt", size, "characters", progress=False).save(
        folder / "tokenizer.json"
    )
    return folder


def spelled(table):
    return bytes.fromhex("".join(table.token_hex)).decode()


def test_bpe_shows_each_merge_and_saves_its_tokenizer(run, tmp_path, capsys):
    (path := tmp_path / "zebra.txt").write_text("zebra zebra zebu <script>", "utf-8")
    results = run("bpe", f"text_file={path}", "vocab_size=259", "text=zeb <script>")
    table = results.table
    assert table["count"].tolist()[1:] == [3, 3, 2] and table.token[2] == "zeb"
    assert table.tokens.tolist() == [25, 22, 19, 17] and table.bytes_per_token[3] == 25 / 17
    assert table["sample"][2] == ["zeb", *"␣<script>"]
    assert tokattn.load_tokenizer(results.folder).count([path.read_text()]) == [17]
    assert "counting words" in capsys.readouterr().err
    assert "<script>" not in (results.folder / "report.html").read_text("utf-8")


def test_bpe_resumes_only_on_the_same_text(run, tmp_path, undrawn):
    (path := tmp_path / "a.txt").write_text("low lower")
    first = run("bpe", f"text_file={path}")
    assert "no pair left" in first.report.findings[-1]
    assert run("bpe", f"text_file={path}").rows == first.rows
    saved = (first.folder / "tokenizer.json").read_bytes()
    path.write_text("new newer")
    with pytest.raises(UserError, match="holds another run"):
        run("bpe", f"text_file={path}")
    assert (first.folder / "tokenizer.json").read_bytes() == saved


def test_tokenizers_gives_ratios_and_costs_and_goes_on_past_a_missing_one(run, tmp_path):
    (corpus := tmp_path / "zebra").mkdir()
    for language, contents in {"en": "aa aa\naa", "zebra": "éé éé\néé", "zh": "猫猫\n猫"}.items():
        (corpus / f"{language}.txt").write_text(contents, "utf-8")
    trained, missing = tmp_path / "zebra.json", tmp_path / "missing.json"
    tokattn.train_bpe(corpus / "en.txt", 300, "characters", progress=False).save(trained)
    overrides = [f"corpus={corpus}", f"tokenizers=[bytes,{missing},{trained}]", "input_per_million_usd=2"]
    results = run("tokenizers", *overrides)
    rows = results.table.set_index(["tokenizer", "language"])
    row = rows.loc["bytes", "zebra"]
    assert (row.tokens, row.tokens_per_word, row.tokens_per_character) == (13, 13 / 3, 13 / 7)
    assert (row.english_ratio, row.input_usd) == (13 / 7, 26e-6)
    # Llama-3.1-8B: 32 layers of 32 heads of 128, four FLOPs an entry for each of 13 × 14 / 2 pairs.
    assert (row.kv_predicted_bytes, row.attention_flops) == (13 * 131_072, 32 * 32 * 128 * 4 * 91)
    assert np.isnan(rows.loc["bytes", "zh"].tokens_per_word)
    assert rows.loc[str(trained), "en"][["gain_ratio", "gain_over"]].tolist() == [7 / 3, "bytes"]
    assert set(rows.loc[str(missing)].status) == {"skipped"} and not results.failed
    assert "is not a file" in rows.loc[str(missing), "en"].reason
    assert any("exact text of zebra, zh" in finding for finding in results.report.findings)
    shutil.copy(trained, missing)
    with pytest.raises(UserError, match="holds another run"):
        run("tokenizers", *overrides)


def test_the_sample_is_labelled(run, undrawn):
    assert "model-written" in run("tokenizers", "tokenizers=bytes").report.findings[-1]


def test_awkward_text_stays_text(run):
    results = run("embedding", *SMALL, f"text={AWKWARD}")
    assert spelled(results.table) == AWKWARD
    page = (results.folder / "report.html").read_text("utf-8")
    chips = re.findall(r'name="token"(?: checked)?>(.*?)</label>', page)
    assert html.unescape("".join(chips)) == AWKWARD.replace(" ", "␣")[:-3] + "‹C2›‹BF›‹E7›‹8C›‹AB›?"
    assert "<script>" not in page
    assert "\n0,ok,,'=," in (results.folder / "results.csv").read_text("utf-8")
    findings = " ".join(tokattn.read_results(results.folder).report.findings)
    assert "With no positions and no mask, attention cannot tell" in findings
    assert findings.count("can tell") == 2 and "depends only on their distance" in findings


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("¿Cómo?", "¿Cómo?"),
        ('"¿Cómo?"', "¿Cómo?"),
        ("'\"a\"'", '"a"'),
        (r"'it\'s'", "it's"),
        ('"Hi," she said, "bye"', '"Hi," she said, "bye"'),
        ('"', '"'),
    ],
)
def test_only_one_pair_of_quotes_around_it_all_is_left_out_and_that_is_said(typed, meant):
    assert given.typed(typed) == meant
    assert bool(given.remarks(typed)) == (typed != meant)


def test_a_text_file_is_taken_as_it_is(run, tmp_path, undrawn):
    (path := tmp_path / "a.txt").write_bytes('\ufeff"a\r\nb"\r\n\r\n'.encode())
    assert spelled(run("embedding", *SMALL, f"text_file={path}").table) == '"a\nb"'


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("embedding", [*SMALL, "text="], "is empty"),
        ("embedding", [*SMALL, "text=a", "text_file=a"], "give one of them"),
        ("embedding", [*SMALL, "text=" + "a" * 1025], "over 1,024 tokens"),
        ("embedding", [*SMALL, "position=learned"], "has learned no positions"),
        ("embedding", ["model=tiny", "model.vocab_size=99"], "set model.vocab_size=256"),
        ("embedding", [f"model.source={RECORDED / 'gpt2'}"], "set tokenizer"),
        ("tokenizers", ["tokenizers=[]"], "must be a list of names"),
        ("tokenizers", ["english=fi"], "unknown english"),
        ("tokenizers", ["input_per_million_usd=-1"], "0 or more"),
        ("bpe", ["text=" + "a" * 501], "as text_file"),
    ],
)
def test_bad_settings_are_refused(run, name, overrides, reason):
    with pytest.raises(UserError, match=reason):
        run(name, *overrides)


def test_vectors_are_the_checkpoints_rows(checkpoint):
    weights = {
        name.removeprefix("transformer."): w
        for name, w in load_file(checkpoint / "model.safetensors").items()
    }
    learned = tokattn.embed_text("the mill", checkpoint)
    rows, count = weights["wte.weight"][learned.ids], len(learned.ids)
    np.testing.assert_array_equal(learned.vectors["embedding"], rows)
    np.testing.assert_array_equal(learned.vectors["position_vector"], weights["wpe.weight"][:count])
    np.testing.assert_allclose(learned.vectors["input"], rows + weights["wpe.weight"][:count], atol=1e-6)

    waves, width = tokattn.embed_text("the mill", checkpoint, position="sinusoidal").vectors, rows.shape[1]
    np.testing.assert_allclose(waves["position_vector"][:, 0], np.sin(np.arange(count)), atol=1e-6)
    np.testing.assert_allclose(waves["input"], rows * width**0.5 + waves["position_vector"], atol=1e-5)

    rope = tokattn.embed_text("the mill", checkpoint, position="rope").vectors
    np.testing.assert_array_equal(rope["input"], rows)
    before, after = (np.split(rope[name], 2, axis=-1) for name in ("query", "rotated_query"))
    turned = (before[0] + 1j * before[1]) * np.exp(1j * rope["angles"])
    np.testing.assert_allclose(after[0] + 1j * after[1], turned, atol=1e-5)


@pytest.mark.parametrize("position", ["rope", "alibi"])
def test_the_written_out_attention_is_the_engines(position):
    model, ids = vectors.first_layer(find("tiny", **MICRO, position=position)), np.arange(5, 14)
    block, span = model.blocks[0], Span.whole(1, len(ids))
    expected, _ = block.attention(block.attention_norm(model.embed(ids[None], span.positions)), span, None)
    ours = block.attention.out(jnp.asarray(order.attended(model, ids, causal=True), jnp.float32))
    np.testing.assert_allclose(ours, expected[0], atol=1e-5)


def test_attention_of_another_kind_is_refused_rather_than_replaced():
    with pytest.raises(tokattn.Unsupported, match="no ordinary queries"):
        vectors.first_layer(find("tiny", attention="linear"))


def test_order_is_seen_through_positions_or_a_mask_and_rope_sees_only_distance():
    model, ids = vectors.first_layer(find("tiny", **MICRO)), [5, 9, 30, 7]
    bare = vectors.with_position(model, "none")
    assert order.order_change(bare, ids).max() < 1e-6
    assert order.order_change(bare, ids, causal=True).max() > 0.01
    for position in ("rope", "sinusoidal", "alibi"):
        assert order.order_change(vectors.with_position(model, position), ids).max() > 0.01
    rope, waves = (order.scores_by_distance(model, position, 5, 9) for position in ("rope", "sinusoidal"))
    assert np.ptp(rope, axis=0).max() < 1e-3 < 0.1 < min(np.ptp(rope[0]), np.ptp(waves, axis=0).max())


@pytest.mark.hub
@pytest.mark.slow
def test_the_default_is_gpt2s_trained_weights(run, undrawn):
    try:
        (path,) = find("openai-community/gpt2").weight_files()
    except UserError as error:
        pytest.skip(str(error))
    table = run("embedding", "text=hello world").table
    assert table.token_id.tolist() == ["31373", "995"]
    with safe_open(path, "numpy") as file:
        assert table.embedding[1] == file.get_slice("wte.weight")[995].tolist()
