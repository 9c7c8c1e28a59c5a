import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from support import MICRO_MODEL, RECORDED, ROOT

import tokattn
from tokattn.attention.variants.sliding import sliding
from tokattn.experiments import quality
from tokattn.measure import planted_fact
from tokattn.model import checkpoints, training
from tokattn.model.data import UNSCORED, Batch, Recall, Text

SMALL = [*MICRO_MODEL[1:], "model.layers=1", "limits.isolate=false", "batch=8", "train.eval_batches=2"]


def test_each_question_has_one_fact_at_the_stated_distance():
    task = Recall()
    batch, distances = task.with_distances(np.random.default_rng(0), 20, 50)
    assert (batch.targets[:, :34] == UNSCORED).all()
    facts = np.take_along_axis(batch.tokens, np.arange(34, 50) - distances, 1)
    assert (facts == 32 + 16 * (batch.tokens[:, 34:] - 16) + batch.targets[:, 34:]).all()
    assert batch.tokens.min() >= task.values  # no answer is ever an input


def test_held_out_text_is_never_trained_on():
    text, random = Text(np.arange(200), 200), np.random.default_rng(0)
    trained, held_out = (text.batch(random, 2000, 8, which) for which in (False, True))
    assert (trained.targets == trained.tokens + 1).all()
    assert (trained.targets.max(), held_out.tokens.min(), held_out.targets.max()) == (179, 180, 199)


@pytest.mark.slow
def test_training_learns_resumes_exactly_and_loads(run, tmp_path, monkeypatch):
    path = tmp_path / "secret diary.txt"
    path.write_text("private words go round and round. " * 40)
    settings = [
        *SMALL,
        f"data={path}",
        "context=16",
        "train.steps=60",
        "train.eval_every=20",
        "train.learning_rate=0.02",
    ]
    whole = run("train", *settings, "attention=sliding", "attention.window=5", folder="whole")
    assert whole.table.held_out_loss_nats.iloc[-1] < 0.5 < 5 < whole.table.held_out_loss_nats.iloc[0]

    save = checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", lambda *arguments: save(*arguments) or 1 / 0)
        assert run("train", *settings, "attention=sliding", "attention.window=5").failed
    resumed = run("train", *settings, "attention=sliding", "attention.window=5")
    assert resumed.table.held_out_loss_nats.tolist() == whole.table.held_out_loss_nats.tolist()
    model, other = tokattn.load(whole.folder), tokattn.load(resumed.folder)
    assert all(map(np.array_equal, jax.tree.leaves(model), jax.tree.leaves(other)))
    assert model.config.attention[0].settings == {"window": 5}
    assert bytes(tokattn.generate(model, [list(b"private w")], 7)[0].tolist()) == b"ords go"

    path.write_text("other words. " * 99)
    with pytest.raises(tokattn.UserError, match=r"holds another run \(data was"):
        run("train", *settings, "attention=sliding", "attention.window=5")


def test_a_checkpoint_of_format_1_still_opens_and_names_no_code(tmp_path):
    folder = shutil.copytree(ROOT / "tests/experiments/format_1", tmp_path / "run")
    expected = np.load(folder / "logits.npy")
    np.testing.assert_allclose(tokattn.load(folder)([[1, 2, 3]]), expected, atol=1e-4)
    assert tokattn.read_results(folder).table.step.tolist() == [0, 2]
    path = folder / "checkpoints/tokattn.json"
    stored = json.loads(path.read_text())
    stored["model"]["attention"] = [{"own": "os.system('true')"}]
    path.write_text(json.dumps(stored))
    with pytest.raises(tokattn.UserError, match="pass it as attention="):
        tokattn.load(folder)
    np.testing.assert_allclose(
        tokattn.load(folder, attention=lambda q, k: k <= q)([[1, 2, 3]]), expected, atol=1e-4
    )
    with pytest.raises(tokattn.UserError, match="does not fit"):
        tokattn.load(folder, attention="latent")


@pytest.mark.slow
def test_a_window_recalls_only_what_it_reaches(run):
    settings = [
        "context=32",
        "batch=32",
        "seed=0",
        "attention=sliding",
        "train.steps=250",
        "train.learning_rate=0.01",
    ]
    (row,) = run("quality", *SMALL, *settings, "timing.seconds=0").table.itertuples()
    assert row.reach_tokens == 15
    assert row.beyond_reach_share < 0.15 < 0.4 < row.within_reach_share


def test_an_object_keeps_its_settings_and_what_cannot_fit_is_not_trained(run):
    chosen = [sliding(window=32), "sinks"]
    table = run("quality", *SMALL, "seed=0", "limits.memory_bytes=1000", attention=chosen).table
    assert table[["window", "status"]].values.tolist() == [[32, "skipped"], [16, "skipped"]]


def test_loaded_weights_are_not_fed_bytes_for_tokens(run):
    with pytest.raises(tokattn.UserError, match="trained on other tokens"):
        run("train", "model=hub", f"model.source={RECORDED / 'llama'}", "data=python-docs")


def test_the_pareto_front_drops_what_is_dominated():
    means = pd.DataFrame({"cost": [1, 1, 2, 3, 4], "recall_share": [0.2, 0.4, 0.3, 0.9, 0.9]})
    assert quality.pareto_front(means, "cost").index.tolist() == [1, 3]


@pytest.mark.slow
def test_loss_by_position_runs_past_the_trained_length(run):
    settings = [
        "context=8",
        "sweep.position=[alibi,learned]",
        "model.max_context=8",
        "train.steps=2",
        "checkpoint=null",
    ]
    results = run("context_quality", *SMALL, *settings, "test_factor=2")
    alibi, learned = (part for _, part in results.table.groupby("position"))
    assert alibi.past_trained_length.tolist() == [False] * 8 + [True] * 8
    assert alibi.loss_nats.between(4, 7).all()
    assert learned.status.tolist() == ["unsupported"]


class Bytes:
    def encode(self, text):
        return list(text.encode())


@pytest.mark.parametrize("depth", [0, 0.3, 1])
def test_a_fact_is_planted_at_its_depth(depth):
    ids, code, distance = planted_fact.prompt(Bytes(), np.random.default_rng(0), 1000, depth)
    assert len(ids) == 1000
    assert bytes(ids[-distance:]).startswith(f" {code}.".encode())
    assert 1 - distance / 1000 == pytest.approx(depth, abs=0.1)


@pytest.mark.slow
def test_float16_keeps_the_small_gradients_of_a_large_batch():
    tokens = np.random.default_rng(0).integers(4096, size=(1024, 33), dtype=np.int32)
    batch, gradients = Batch(tokens[:, :-1], tokens[:, 1:]), []
    weights = jax.tree.leaves(tokattn.load("micro", vocab_size=4096, layers=1))
    for dtype in ("float16", "float32"):
        structure = jax.tree.structure(tokattn.load("micro", vocab_size=4096, layers=1, dtype=dtype))
        found = jax.jit(training.loss_and_gradients)(jax.tree.unflatten(structure, weights), batch)[1]
        gradients.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found)]))
    narrow, wide = gradients
    assert np.linalg.norm(narrow - wide) < 0.005 * np.linalg.norm(wide)
