"""Records transformers' recurrent layers under tests/attention/recorded, so that the tests need no PyTorch.

Needs the `bench` extra. Each file holds one small random layer's weights, an input `x` and its output `y`.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

FOLDER = Path(__file__).parents[1] / "tests/attention/recorded"
WIDTH, LENGTH = 12, 75
# Sizes differ from each other, so that two swapped axes cannot pass.
QWEN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "rms_norm_eps": 1e-5}
QWEN |= {"linear_key_head_dim": 5, "linear_value_head_dim": 3}
MAMBA = {"num_heads": 4, "head_dim": 6, "state_size": 5, "n_groups": 1, "chunk_size": 16}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 4, "ssm_state_size": 5, "n_groups": 2, "chunk_size": 16}
LAYERS = {
    "qwen3_5": (Qwen3_5GatedDeltaNet, "qwen3_5_text", QWEN),
    "qwen3_next": (Qwen3NextGatedDeltaNet, "qwen3_next", QWEN),
    "mamba2": (Mamba2Mixer, "mamba2", MAMBA),
    "nemotron_h": (NemotronHMamba2Mixer, "nemotron_h", NEMOTRON),
}


def record(name: str) -> None:
    torch.manual_seed(0)
    kind, model_type, sizes = LAYERS[name]
    layer = kind(AutoConfig.for_model(model_type, hidden_size=WIDTH, **sizes), layer_idx=0).eval()
    for weight in layer.parameters():
        # Norms and skips start at 1, which would hide a mistake in either.
        weight += 0.3 * torch.randn_like(weight)
    # From a head that remembers the whole input to one that forgets within a token or two.
    layer.A_log.copy_(torch.linspace(-4, 1, len(layer.A_log)))
    layer.dt_bias.normal_()
    x = torch.randn(2, LENGTH, WIDTH)
    arrays = layer.state_dict() | {"x": x, "y": layer(x)}
    np.savez(FOLDER / f"{name}.npz", **{key: array.numpy() for key, array in arrays.items()})


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with torch.no_grad():
        for name in LAYERS:
            record(name)
