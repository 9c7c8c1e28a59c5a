import json

import pytest
from support import RECORDED

import tokattn
from tokattn.attention.variant import Variant
from tokattn.report import files

CARD = "name: Card\nmemory_bytes: 20e9\nbytes_per_s: 1e12\nflops_per_s: {float16: 1e14}\n"


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a run's time."""
    monkeypatch.setattr(files, "write", lambda *arguments: None)


def test_a_run_on_a_users_own_hardware(run, tmp_path):
    (tmp_path / "hardware").mkdir()
    (tmp_path / "hardware/card.yaml").write_text(CARD)
    results = run(
        "estimate", "hardware=card", "sweep.context=[1000,200000]", f"hydra.searchpath=[file://{tmp_path}]"
    )
    table, said = results.table, " ".join(results.report.findings)
    assert table.kv_predicted_bytes.tolist() == [131_072_000, 26_214_400_000]
    assert table.params.tolist() == [8_030_261_248] * 2 and set(table["dtype"]) == {"float16"}
    assert table.fits.tolist() == [True, False] and table.past_model_limit.tolist() == [False, True]
    assert table.decode_per_token_roofline_s.tolist() == (table.decode_traffic_bytes / 1e12).tolist()
    assert f"one pass, the longest context that fits is {table.longest_context_tokens[0]:,}" in said
    assert "cannot serve that" in said and f"can serve is {table.longest_served_context_tokens[0]:,}" in said
    assert "1 of 2 rows are past the model's own limit of 131,072" in said
    assert table.jax_memory_bytes.isna().all() and "XLA_CLIENT_MEM_FRACTION" not in said
    assert {"estimate.png", "memory.tex", "time.md", "report.html"} <= {
        p.name for p in results.folder.iterdir()
    }


def test_the_report_counts_the_rows_that_fit_the_device_but_not_jaxs_share(run, undrawn):
    results = run("estimate", "context=32768", "sweep.batch=[1,7,10]")
    assert results.table.fits.tolist() == [True, True, False]
    assert set(results.table.jax_memory_bytes) == {84_942_979_072 * 3 // 4}
    (said,) = [finding for finding in results.report.findings if "XLA_CLIENT_MEM_FRACTION" in finding]
    assert "In 1 of 3 rows the one-pass peak fits the device but not the 63.7 GB" in said


def test_a_folder_whose_rows_lack_jaxs_share_opens(run, undrawn):
    results = run("estimate", "context=32768", "batch=7")
    path = results.folder / "results.jsonl"
    row = json.loads(path.read_text())
    del row["jax_memory_bytes"]
    path.write_text(json.dumps(row) + "\n")
    others = [finding for finding in results.report.findings if "XLA_CLIENT_MEM_FRACTION" not in finding]
    assert tokattn.read_results(results.folder).report.findings == others


def test_a_folder_from_before_weight_formats_opens(run, undrawn):
    results = run("estimate", "context=32768")
    path = results.folder / "results.jsonl"
    row = {key: value for key, value in json.loads(path.read_text()).items() if "serv" not in key}
    del row["weight_format"]
    path.write_text(json.dumps(row) + "\n")
    again = tokattn.read_results(results.folder)
    assert "take 16.1 GB in bfloat16" in again.report.findings[0] and "serve" not in again.report.findings[0]


def test_formats_are_an_axis_and_every_saved_table_names_them(run):
    results = run("estimate", "model=gpt-oss-120b", "context=8192", "sweep.weight_format=[native,mxfp4,fp8]")
    assert results.table.weight_format.tolist() == ["mxfp4 (native)", "mxfp4", "fp8"]
    assert results.table.serves.tolist() == [True, True, False]
    for name in ("memory.md", "memory.tex", "time.md", "time.tex", "results.csv"):
        assert all(word in (results.folder / name).read_text() for word in ("mxfp4", "fp8", "bfloat16"))


def test_a_comparison_names_the_formats_and_what_cannot_be_served(run, undrawn):
    one, other = (
        run("estimate", f"model={name}", "context=64", folder=name).folder
        for name in ("qwen3-32b", "deepseek-v3.2")
    )
    report = run("compare", f"folders=[{one},{other}]", folder="both").report
    assert "deepseek-v3.2 in fp8" in report.findings[-3] and "cannot serve" in report.findings[-2]
    assert "qwen3-32b in bfloat16" in report.tables[1].title and "formats" in report.tables[1].cells()[0]


def test_a_dtype_alone_is_that_of_every_weight(run, undrawn):
    (row,) = run("estimate", "model=gpt-oss-120b", "context=8", "dtype=bfloat16").rows
    assert (row["weight_format"], row["weights_bytes"]) == ("bfloat16", 2 * row["params"])


def test_a_folders_shape_can_change_since_no_weights_are_read(run, undrawn):
    table = run(
        "estimate", "model=hub", f"model.source={RECORDED / 'llama'}", "sweep.kv_heads=[1,4]", "context=8"
    ).table
    assert table.kv_predicted_bytes[1] == 4 * table.kv_predicted_bytes[0]


def test_an_edited_config_does_not_resume(run, tmp_path, undrawn):
    stated, path = json.loads((RECORDED / "llama/config.json").read_text()), tmp_path / "model.json"
    path.write_text(json.dumps(stated))
    first, again = (run("estimate", "model=hub", f"model.source={path}").rows for _ in range(2))
    assert first == again and first[-1]["context"] == stated["max_position_embeddings"]
    path.write_text(json.dumps(stated | {"num_hidden_layers": 3}))
    with pytest.raises(tokattn.UserError, match="holds another run"):
        run("estimate", "model=hub", f"model.source={path}")


def test_a_dtype_without_a_rate_draws_no_times(run, undrawn):
    report = run("estimate", "hardware=t4", "dtype=bfloat16", "context=64").report
    assert len(report.charts[0].figure.axes) == 2
    assert any("no bfloat16 rate" in finding for finding in report.findings)


def test_undeclared_costs_are_empty(run, undrawn):
    results = run("estimate", "model=tiny", "context=64", attention={"full": "full", "own": Variant()})
    assert results.table.kv_predicted_bytes.isna().tolist() == [False, True]
    assert "declares no parameter count" in results.report.findings[1]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["timing.repeats=1"], "timing.repeats is not a setting"),
        (["+sweep.seed=[0,1]"], "sweep.seed has no effect"),
        (["model.rope_theta=5"], "rope_theta has no effect"),
        (["attention=latent", "kv_heads=1"], "kv_heads has no effect"),
        (["hardware=h1000"], "unknown hardware"),
    ],
)
def test_settings_without_effect_are_refused(run, overrides, named):
    with pytest.raises(tokattn.UserError, match=named):
        run("estimate", *overrides)


def test_the_report_states_the_settings_that_have_no_column(run, undrawn):
    results = run("estimate", "sweep.attention=[full,latent]", "attention_settings.latent.kv_rank=512")
    assert "kv_rank=512" in " ".join(results.report.findings)
