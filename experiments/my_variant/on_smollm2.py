"""Perplexity and cache size of SmolLM2 with soft-capping and TOVA swapped in, without training."""

from importlib.resources import files

import jax
import numpy as np
from attention.softcap import softcap
from attention.tova import tova

import tokattn

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {
    "full": "full",
    **{f"softcap, cap {cap:g}": softcap(cap=cap) for cap in (50.0, 20.0, 10.0)},
    "tova, budget 64": tova(budget=64),
}


def perplexity(model: tokattn.Transformer, tokens: np.ndarray) -> float:
    log_probs = jax.nn.log_softmax(model(tokens[None])[0, :-1])
    return float(np.exp(-log_probs[np.arange(len(tokens) - 1), tokens[1:]].mean()))


def main() -> None:
    text = files("tokattn").joinpath("tokens/samples/story.txt").read_text(encoding="utf-8")
    tokens = np.array(tokattn.load_tokenizer(SOURCE).encode(text))
    print(f"{len(tokens)} tokens\n{'attention':<18}{'perplexity':>12}{'cache bytes':>14}")
    for label, attention in VARIANTS.items():
        model = tokattn.load(SOURCE, dtype="float32", attention=attention)
        cache = model.init_cache(batch=1, capacity=len(tokens))
        print(f"{label:<18}{perplexity(model, tokens):>12.2f}{cache.nbytes:>14,}")


if __name__ == "__main__":
    main()
