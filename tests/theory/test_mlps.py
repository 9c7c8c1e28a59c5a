import numpy as np
import pytest

from tokattn.errors import UserError
from tokattn.model.source import build_config
from tokattn.theory import costs
from tokattn.theory.layers import Experts

SHAPE = {"vocab_size": 32000, "d_model": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "mlp_dim": 14336}
MISTRAL = build_config(SHAPE)
MIXTRAL = build_config(SHAPE | {"experts": Experts(count=8, active=2, dim=14336)})
EXPERT = 3 * 4096 * 14336


def test_mixtral_has_its_published_sizes():
    assert costs.params(MIXTRAL) == 46_702_792_704
    assert round(costs.active_params(MIXTRAL) / 1e9, 1) == 12.9
    assert costs.active_params(MISTRAL) == costs.params(MISTRAL)


def test_a_step_reads_the_active_experts_and_one_embedding_row():
    read = costs.active_params(MIXTRAL) - 31999 * 4096
    assert costs.forward_bytes(MIXTRAL, 99, 100) == 4 * read + costs.kv_bytes(MIXTRAL, 100)


@pytest.mark.parametrize("tokens", [2, 5, 200])
def test_idle_experts_match_a_simulated_router(tokens):
    chosen = np.random.default_rng(0).random((4000, tokens, 8)).argsort()[..., :2]
    idle = np.mean([8 - len(set(trial.flat)) for trial in chosen])
    assert MIXTRAL.layer_specs[0].feed_forward.idle_params(tokens) / EXPERT == pytest.approx(idle, abs=0.05)


def test_experts_widen_with_the_model():
    assert MIXTRAL.with_width(8192).extras.experts.dim == 2 * 14336


def test_what_only_the_formulas_read_is_marked_for_the_engine_to_refuse():
    assert MIXTRAL.unimplemented == ()
    assert MIXTRAL.changed(norms_per_layer=1, head_bias=True).unimplemented == (
        "head_bias",
        "norms_per_layer",
    )
    with pytest.raises(UserError, match="experts is not a setting"):
        build_config(SHAPE | {"experts": 8})
