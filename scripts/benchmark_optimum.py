"""Time to finish one grid, start to exit: tokattn beside optimum-benchmark 0.6.

    python scripts/benchmark_optimum.py PYTHON

optimum-benchmark needs transformers 4, so PYTHON is that of an environment of its own, made with
`pip install "optimum-benchmark==0.6.*" "transformers<5"`. Both measure latency and memory, with 16 new
tokens, one warm-up and three repeats.
"""

import subprocess
import sys
import tempfile
import time

MODEL, CONTEXTS = "HuggingFaceTB/SmolLM2-135M-Instruct", [128, 256, 512, 1024]


def peer() -> None:
    from optimum_benchmark import Benchmark, BenchmarkConfig, InferenceConfig, ProcessConfig, PyTorchConfig

    for context in CONTEXTS:
        scenario = InferenceConfig(
            latency=True,
            memory=True,
            warmup_runs=1,
            iterations=3,
            duration=0,
            input_shapes={"batch_size": 1, "sequence_length": context},
            generate_kwargs={"max_new_tokens": 16, "min_new_tokens": 16},
        )
        backend = PyTorchConfig(model=MODEL, device="cpu", task="text-generation", library="transformers")
        Benchmark.launch(
            BenchmarkConfig(name="grid", backend=backend, scenario=scenario, launcher=ProcessConfig())
        )


def seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--peer":
        peer()
    else:
        grid = [
            "model=hub",
            f"model.source={MODEL}",
            f"sweep.context={CONTEXTS}",
            "kernel=auto",
            "timing.seconds=0",
            "timing.rounds=1",
            "timing.threads=all",
        ]
        ours = seconds([sys.executable, "-m", "tokattn.run", "+experiment=context_sweep", *grid])
        theirs = seconds([sys.argv[1], __file__, "--peer"])
        print(f"tokattn {ours:.1f} s, optimum-benchmark {theirs:.1f} s: {theirs / ours:.1f} times sooner")
