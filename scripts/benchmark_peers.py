"""tokattn beside PyTorch, transformers and jax.nn, in one run. Needs the `bench` extra.

    python scripts/benchmark_peers.py engine|attention|window [--dtype bfloat16] [--json FILE]

Contenders take turns, sample by sample, so a machine whose speed drifts treats them alike.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too

import jax
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import tokattn
from tokattn.attention.variants.sliding import sliding
from tokattn.devices.local import describe
from tokattn.measure import ceilings
from tokattn.measure.bench import Bench
from tokattn.theory import costs

TORCH_DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
NEW_TOKENS = 64
Results = dict[str, float]


def race(contenders: dict[str, Callable[[], Any]], rounds: int) -> Results:
    """Median seconds, after two calls to compile and warm up."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, call in contenders.items():
            if TORCH_DEVICE == "cpu":  # a GPU would only lower its clock
                time.sleep(0.2)  # the last contender's threads spin for a while before they sleep
            start = time.perf_counter()
            jax.block_until_ready(call())
            if TORCH_DEVICE == "cuda":
                torch.cuda.synchronize()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[2:]) for name, times in samples.items()}


def peer_model(model: Any, name: str, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if "/" in name:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(TORCH_DEVICE)
    ours = model.config  # a Llama preset: the same shape, with random weights
    shape = LlamaConfig(
        vocab_size=ours.vocab_size,
        hidden_size=ours.d_model,
        intermediate_size=ours.mlp_dim,
        num_hidden_layers=ours.layers,
        num_attention_heads=ours.heads,
        num_key_value_heads=ours.kv_heads,
        tie_word_embeddings=ours.tied_embeddings,
    )
    with torch.device(TORCH_DEVICE):
        return AutoModelForCausalLM.from_config(shape, dtype=getattr(torch, dtype)).eval()


def engine(options: argparse.Namespace) -> Results:
    """Decoding is a whole generation less a prefill, on both sides."""
    from transformers import StaticCache

    length = options.tokens or 512
    model = tokattn.load(options.model, dtype=options.dtype)
    peer = peer_model(model, options.model, options.dtype)
    prompt = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length))
    ids, static = torch.tensor(prompt, device=TORCH_DEVICE), StaticCache(peer.config, length + NEW_TOKENS)
    compiled = torch.compile(peer.forward, mode="reduce-overhead", dynamic=False)

    def theirs(step: Callable[..., Any], steps: int, cache: Any = None) -> None:
        if cache is not None:
            cache.reset()
        out = peer(ids, logits_to_keep=1, past_key_values=cache)
        for _ in range(steps):
            out = step(out.logits.argmax(-1), past_key_values=out.past_key_values)

    runs = {
        "tokattn": lambda steps: tokattn.generate(model, prompt, steps + 1, stop_tokens=[]),
        "eager": lambda steps: theirs(peer, steps),
        "compiled": lambda steps: theirs(compiled, steps, static),
    }
    calls = {
        f"{name} {n}": lambda run=run, n=n: run(n) for name, run in runs.items() for n in (0, NEW_TOKENS)
    }
    seconds = race(calls, options.rounds)
    prefill = {name: length / seconds[f"{name} 0"] for name in runs}
    decode = {name: NEW_TOKENS / (seconds[f"{name} {NEW_TOKENS}"] - seconds[f"{name} 0"]) for name in runs}
    bench = Bench(describe())
    bandwidth = max(ceilings.bytes_per_s(bench, ceilings.probed_bytes(bench, None)) for _ in range(5))
    middle = length + NEW_TOKENS // 2
    return {
        **{f"prefill tokens/s, {name}": rate for name, rate in prefill.items()},
        **{f"decode tokens/s, {name}": rate for name, rate in decode.items()},
        "prefill, times the faster peer": prefill["tokattn"] / max(prefill["eager"], prefill["compiled"]),
        "decode, times the faster peer": decode["tokattn"] / max(decode["eager"], decode["compiled"]),
        "measured bandwidth, GB/s": bandwidth / 1e9,
        "decode, share of it": costs.forward_bytes(model.config, middle - 1, middle)
        * decode["tokattn"]
        / bandwidth,
    }


def inputs(options: argparse.Namespace, length: int) -> tuple[list[Any], list[Any]]:
    arrays = np.random.default_rng(0).standard_normal(
        (3, 1, length, options.heads, options.head_dim), np.float32
    )
    theirs = torch.tensor(arrays).to(TORCH_DEVICE, getattr(torch, options.dtype)).transpose(2, 3).contiguous()
    return [jax.numpy.asarray(x, options.dtype) for x in arrays], list(theirs)


def attention(options: argparse.Namespace) -> Results:
    length = options.tokens or 4096
    ours, theirs = inputs(options, length)
    programs = {
        "tokattn": jax.jit(tokattn.attend).lower(*ours).compile(),
        "jax.nn": jax.jit(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True))
        .lower(*ours)
        .compile(),
    }
    scratch = {name: program.memory_analysis().temp_size_in_bytes for name, program in programs.items()}
    calls = {name: lambda program=program: program(*ours) for name, program in programs.items()}
    seconds = race(
        calls | {"SDPA": lambda: scaled_dot_product_attention(*theirs, is_causal=True)}, options.rounds
    )
    return {
        **{f"ms, {name}": 1e3 * value for name, value in seconds.items()},
        **{f"scratch MB, {name}": value / 1e6 for name, value in scratch.items()},
        **{f"speed, times {name}": seconds[name] / seconds["tokattn"] for name in ("jax.nn", "SDPA")},
        "TFLOP/s": 2 * options.heads * options.head_dim * length * (length + 1) / seconds["tokattn"] / 1e12,
    }


def window(options: argparse.Namespace) -> Results:
    length, size = options.tokens or 16_384, 512
    ours, theirs = inputs(options, length)
    mask = torch.ones(length, length, dtype=torch.bool, device=TORCH_DEVICE).tril().triu(1 - size)
    calls = {
        "sliding": lambda: tokattn.attend(*ours, attention=sliding(window=size)),
        "full": lambda: tokattn.attend(*ours),
        "SDPA with the mask": lambda: scaled_dot_product_attention(*theirs, attn_mask=mask),
    }
    seconds = race(calls, options.rounds)
    ratios = {
        f"sliding, times {name}": value / seconds["sliding"] for name, value in list(seconds.items())[1:]
    }
    return {f"ms, {name}": 1e3 * value for name, value in seconds.items()} | ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["engine", "attention", "window"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a Llama preset")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--head-dim", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if jax.default_backend() == "tpu":
        parser.error("PyTorch would run on the CPU and JAX on the TPU, so their times cannot be compared")
    if TORCH_DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("JAX sees a GPU and PyTorch does not: install a PyTorch that is built for CUDA")
    torch.set_grad_enabled(False)
    results = globals()[options.benchmark](options)
    print(f"{describe().kind}; JAX {jax.__version__}, PyTorch {torch.__version__}; {options.dtype}")
    for name, value in results.items():
        print(f"{value:10.2f}  {name}")
    if options.json:
        options.json.write_text(json.dumps(results))
