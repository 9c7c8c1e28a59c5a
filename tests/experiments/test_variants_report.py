import pandas as pd

from tokattn.experiments import variants
from tokattn.runner.axes import KEYS


def row(attention, context, batch, time_s, kv_bytes, unsteady=0):
    times = {f"{name}_s": time_s for name in ("attention", "prefill", "decode_per_token")}
    point = {"attention": attention, "context": context, "batch": batch, "dtype": "float32"}
    spread = {"prefill_samples_s": [time_s] * 2, "prefill_rounds_s": [time_s - unsteady, time_s + unsteady]}
    sizes = {"kv_measured_bytes": kv_bytes, "attention_flops": None}
    return dict.fromkeys(KEYS, 1) | point | times | spread | sizes


def test_each_variant_is_set_against_full_attention_at_its_own_point():
    table = pd.DataFrame(
        [
            *(row("full", n, batch, n * batch, 8 * n * batch) for n in (10, 20) for batch in (1, 2)),
            row("mine", 10, 2, 18, 40, unsteady=2),
            row("mine", 20, 2, float("nan"), 40),  # not timed
        ]
    )
    (shown,) = variants.against_full_table(table)
    assert shown.cells()[1][-1] == ["10", "mine", "2", "0.9×", "0.9×", "0.9×", "0.25×"]
    assert "prefill 0.9× (within the spread), decode 0.9×, cache 0.25×." in [*variants.findings(table)][-1]


def test_a_variant_without_kv_heads_is_set_against_the_most_whichever_is_quicker():
    rows = [row("full", 10, 1, heads, 10 * heads) | {"kv_heads": heads} for heads in (1, 4)]
    table = pd.DataFrame([*rows, row("latent", 10, 1, 2, 20) | {"kv_heads": None}])
    assert "full attention with 4 KV heads" in [*variants.findings(table)][-1]
    assert "cache 0.5×" in [*variants.findings(table)][-1]
