"""Times every experiment and public function on a small input, and on one ten times the usual size.

python scripts/benchmark_sizes.py [NAME ...]
"""

import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmark_bill import write_trace

import tokattn

TRAINED = "checkpoint=null position=rope"
# What is varied, its two values, and the overrides that take one of them at {}.
EXPERIMENTS = {
    "context_sweep": ("tokens", 100, 20_000, "kernel=auto context={}"),
    "variants": ("tokens", 100, 20_000, "context={} timing.rounds=1"),
    "decoding": ("tokens", 100, 10_000, "context={}"),
    "memory_table": ("tokens", 100, 160_000, "context={}"),
    "kv_cache": ("tokens", 100, 40_000, "context={}"),
    "prefill_decode": ("sequences", 3, 160, "context=100 batch={}"),
    "d_model_sweep": ("wide", 192, 2560, "position=rope d_model={}"),
    "prefix_cache": ("tokens", 200, 20_000, "context={} shares=[0.95] scenarios=[]"),
    "estimate": ("rows", 6, 60, "sweep.batch={batches}"),
    "compare": ("rows", 6, 60, "folders=[estimate-{0},other-{0}] quantities=kv_predicted_bytes"),
    "train": ("steps", 50, 6000, "train.steps={}"),
    "quality": ("tokens", 40, 640, "attention=sliding seed=0 train.steps=50 context={}"),
    "context_quality": ("times the trained length", 2, 40, TRAINED + " train.steps=50 test_factor={}"),
    "bpe": ("kB", 3, 10_000, "text_file=text-{}.txt vocab_size=5000"),
    "tokenizers": ("kB a language", 3, 2500, "corpus=corpus-{} tokenizers=[gpt2]"),
    "embedding": ("characters", 20, 2000, "text_file=sentence-{}.txt"),
    "bill": ("MB", 1, 300, "trace=trace-{}.jsonl tokenizer=gpt2"),
}
MODEL = "model = load('small'); ids = np.arange(n)[None] % 999"
# The same, with Python that prepares and Python that is timed, where the value is `n`.
FUNCTIONS = {
    "load": ("layers", 2, 80, "", "load('small', layers=n)"),
    "Transformer": ("tokens", 10, 5000, MODEL, "model(ids)"),
    "prefill": ("tokens", 10, 5000, MODEL, "prefill(model, ids, model.init_cache(1, n))"),
    "generate": ("new tokens", 5, 640, MODEL, "generate(model, ids[:, :5], n)"),
    "PrefixCache": ("tokens", 50, 5000, MODEL + "; kept = PrefixCache()",
                    "generate(model, ids, 1, prefix_cache=kept)"),
    "attend": ("tokens", 50, 40_000, "x = np.ones((1, n, 8, 64), 'float32')", "attend(x, x, x)"),
    "check": ("tokens", 50, 3000, "", "check('sliding', length=n)"),
    "plot_mask": ("tokens", 50, 20_000, "", "plot_mask('block_sparse', n).savefig('mask.png')"),
    "estimate": ("tokens", 50, 1_300_000, "", "estimate('llama-3.1-8b', context=n)"),
    "read_results": ("rows", 6, 60, "", "read_results(f'other-{n}').report"),
    "load_tokenizer": ("kB", 3, 10_000, "text = open(f'text-{n}.txt').read()",
                       "len(load_tokenizer('gpt2').encode(text))"),
    "train_bpe": ("kB", 3, 10_000, "", "train_bpe(f'text-{n}.txt', 5000, progress=False)"),
    "compare_tokenizers": ("kB a language", 3, 2500, "", "compare_tokenizers(f'corpus-{n}', ['gpt2'])"),
    "embed_text": ("characters", 20, 2000, "", "embed_text(open(f'sentence-{n}.txt').read())"),
    "bill": ("MB", 1, 300, "", "bill(f'trace-{n}.jsonl', tokenizer='gpt2')"),
}  # fmt: skip
TIMED = """
import time, jax, numpy as np, tokattn
n = {n}
{prepare}
for _ in "12":
    start = time.perf_counter()
    jax.block_until_ready({call})
    print(time.perf_counter() - start)
"""


def write_inputs() -> None:
    lines = [line for line in "\n".join(topics.values()).splitlines() if line.strip()]
    chance = random.Random(0)

    def text(kilobytes: int) -> str:
        return "\n".join(chance.choices(lines, k=kilobytes * 1000 * len(lines) // len("\n".join(lines))))

    for size in (3, 10_000):
        Path(f"text-{size}.txt").write_text(text(size))
    for size in (3, 2500):
        Path(f"corpus-{size}").mkdir()
        for language in ("en", *"abcdefghij"):
            Path(f"corpus-{size}/{language}.txt").write_text(text(size))
    for size in (20, 2000):
        Path(f"sentence-{size}.txt").write_text(" ".join(text(9).split())[:size])
    for size in (1, 300):
        write_trace(Path(f"trace-{size}.jsonl"), size * 1e6, 20, "claude-sonnet-4-6")
    for size in (6, 60):
        for name, dtype in [("estimate", "bfloat16"), ("other", "float32")]:
            experiment("estimate", size, f"dtype={dtype} hydra.run.dir={name}-{size}")


def experiment(name: str, size: int, more: str = "") -> str:
    overrides = EXPERIMENTS[name][-1].format(size, batches=str([*range(1, size // 6 + 1)]).replace(" ", ""))
    command = [sys.executable, "-m", "tokattn.run", f"+experiment={name}", *f"{overrides} {more}".split()]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return f"{time.perf_counter() - start:.1f} s"


def function(name: str, size: int) -> str:
    prepare, call = (
        re.sub(rf"\b({'|'.join(tokattn.__all__)})\(", r"tokattn.\1(", code) for code in FUNCTIONS[name][-2:]
    )
    code = TIMED.format(n=size, prepare=prepare, call=call)
    first, second = map(float, subprocess.check_output([sys.executable, "-c", code], text=True).split())
    return f"{first:.1f} s, then {second:.2g} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        for kind, cases in [(experiment, EXPERIMENTS), (function, FUNCTIONS)]:
            print(f"\n| {kind.__name__} | sizes | small | large |\n|---|---|--:|--:|")
            for name, (unit, small, large, *_) in cases.items():
                if name in (sys.argv[1:] or cases):
                    times = f"{kind(name, small)} | {kind(name, large)}"
                    print(f"| `{name}` | {small:,} and {large:,} {unit} | {times} |", flush=True)
