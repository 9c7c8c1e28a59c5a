"""Run by test_sharding.py in a process with eight virtual devices. Prints each case's largest error."""

import json

import jax
import jax.numpy as jnp
import numpy as np

import tokattn

SHAPE = {"vocab_size": 64, "d_model": 32, "layers": 2, "heads": 4, "kv_heads": 2, "mlp_dim": 48}
OFFSETS = np.array([0, 1, 5, 17])
CASES = {
    "all three axes": ({"data": 2, "tensor": 2, "sequence": 2}, {}),
    "a ring of four": (
        {"sequence": 4, "tensor": 2},
        {"attention": {"layers": ["sinks", "latent"], "window": 8}},
    ),
    "a user's mask": ({"sequence": 2, "tensor": 2}, {"attention": lambda q, k: jnp.isin(q - k, OFFSETS)}),
    "no ring": ({"data": 2, "tensor": 4}, {"position": "alibi", "kernel": "naive"}),
}
PROMPTS = [list(range(1, 28)), list(range(40, 51))]


def outputs(settings, gradient):
    model = tokattn.load("tiny", **SHAPE, **settings)
    results = [tokattn.generate(model, PROMPTS, 4, return_logits=True)[1]]
    if gradient:  # at an odd length
        tokens = np.array([PROMPTS[0]] * 2)
        results += jax.tree.leaves(jax.jit(jax.grad(lambda model: (model(tokens) ** 2).mean()))(model))
    return model, [np.asarray(result) for result in results]


errors = {}
for name, (axes, settings) in CASES.items():
    gradient = name == "all three axes"
    _, expected = outputs(settings, gradient)
    with tokattn.mesh(**axes):
        model, sharded = outputs(settings, gradient)
    assert model.embedding[...].addressable_data(0).shape == (64 // axes["tensor"], 32)
    errors[name] = max(float(np.abs(a - b).max()) for a, b in zip(sharded, expected, strict=True))
print(json.dumps(errors))
