# @package _global_
_target_: tokattn.experiments.calibrate.EXPERIMENT
about: Fits the constants that predict times to this device, and writes them as a hardware file

dtype: null  # null: float32 on a CPU, bfloat16 on an accelerator, float16 on a GPU without it
scale: null  # of the probe models' widths and lengths; null: 1 on a CPU, and 4 on an accelerator

timing: {repeats: 2, seconds: 0.3, rounds: 4, threads: all, drift: null}
limits: {timeout_s: 600, memory_bytes: null, isolate: null}
