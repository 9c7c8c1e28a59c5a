"""Naive decoding against cached: single steps at exact lengths, and totals summed from them."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tokattn.experiments.runner import summary
from tokattn.experiments.runner.rounds import Timed
from tokattn.experiments.runner.sweep import INFERENCE_ONLY
from tokattn.measure import predictions
from tokattn.measure.point import Conditions, Point, Row
from tokattn.report import figures
from tokattn.report.content import Chart, Report
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

COMPARED_TOKENS = 4
HEADERS = {
    "decode_per_token_s": "one step",
    "decode_flops": "its FLOPs",
    "summed_s": "all steps, summed",
    "summed_flops": "their FLOPs",
    "speedup_ratio": "speed-up of a step",
    "same_tokens": "same tokens",
}


class Decoding(Timed):
    columns = (*HEADERS, "decode_attention_flops", "difference_logits")
    without = INFERENCE_ONLY

    def contexts(self, platform: str) -> list[int]:
        return super().contexts(platform)[:6]  # each naive step is a whole prefill

    @staticmethod
    def measure(point: Point, conditions: Conditions) -> Iterator[Row]:
        from tokattn.measure import stages
        from tokattn.model.generation import generate

        yield predictions.model_columns(point, conditions.device.memory_bytes)
        prefill = stages.compiled(stages.Prefill, point)
        decoding = stages.compiled(stages.Decode, point, conditions.new_tokens)
        yield decoding.columns
        conditions.require_room(max(prefill.program.peak_bytes, decoding.program.peak_bytes))
        model = stages.weights(point)
        yield decoding.time(model, *prefill.bind(model)(), conditions.budget)
        if point.decoding == "naive" and conditions.first:
            new = min(COMPARED_TOKENS, point.context)
            prompt = stages.prompt(point)[0][:, : point.context - new + 1]
            cached, naive = (generate(model, prompt, new, way, return_logits=True) for way in (True, False))
            # A random model can repeat one token whatever it attends to, so the logits are compared too.
            difference = float(abs(cached[1] - naive[1]).max())
            yield {"same_tokens": bool((cached[0] == naive[0]).all()), "difference_logits": difference}

    @classmethod
    def derived(cls, table: "pd.DataFrame") -> "pd.DataFrame":
        for _, part in summary.series(table, "context"):
            for step, total in [("decode_per_token_s", "summed_s"), ("decode_flops", "summed_flops")]:
                known = part.dropna(subset=step).sort_values("context")
                if len(known):
                    table.loc[known.index, total] = summed(
                        known.context.to_numpy(), known[step].to_numpy(float)
                    )
        for _, part in summary.series(table, "decoding"):
            times = part.set_index("decoding").decode_per_token_s
            if len(times) == 2:
                table.loc[part.index[part.decoding == "cached"], "speedup_ratio"] = (
                    times["naive"] / times["cached"]
                )
        return super().derived(table)

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        parts = summary.series(table, "context")
        exponents = summary.fits(
            parts, ["decode_attention_flops", "decode_flops", "decode_per_token_s", "summed_s"]
        )
        start = f"{table.context.min():,}"
        title = f"Totals are for writing from {start} tokens up to the context, summed from single steps"
        figure, axes = figures.panels(3)
        figures.scaling(axes[0], parts, "context", "One step", "decode_per_token_s")
        figures.scaling(axes[1], parts, "context", "FLOPs of one step", predicted="decode_flops")
        figures.scaling(axes[2], parts, "context", f"All steps from {start} tokens, summed", "summed_s")
        figures.legend(figure, [label for label, _ in parts], predicted="formula", measured="measured")
        caption = (
            "Steps are timed at exact lengths. The sum interpolates between them, and is not itself timed."
        )
        return Report(
            [*findings(table, parts), *summary.caveats(table)],
            [summary.table_of("decoding", title, table, HEADERS), *summary.fits_table(exponents)],
            [Chart("decoding", caption, figure)],
            exponents,
        )


def summed(lengths: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The cost of every step from the shortest length to each, with a power law between measured ones."""
    every = np.arange(lengths[0], lengths[-1] + 1)
    return np.exp(np.interp(np.log(every), np.log(lengths), np.log(steps))).cumsum()[lengths - lengths[0]]


def findings(table: "pd.DataFrame", parts: figures.Series) -> Iterator[str]:
    for label, part in parts:
        if time := summary.fit(part, "decode_per_token_s"):
            work = summary.fit(part, "decode_attention_flops")
            attention = f", and its attention FLOPs as n^{work.exponent:z.2f}" if work else ""
            yield summary.named(label, f"a step's time grows as {time}{attention}.")
        if len(paired := part.dropna(subset="speedup_ratio").sort_values("context")):
            ends = paired.iloc[[0, -1]].drop_duplicates("context").itertuples()
            gains = " and ".join(f"{human('_ratio', row.speedup_ratio)} at {row.context:,}" for row in ends)
            yield summary.named(label, f"a step is faster than a naive one by {gains} tokens.")
    if len(compared := table.dropna(subset="same_tokens")):
        yield (
            f"Both chose the same tokens at {int(compared.same_tokens.sum())} of {len(compared)} points, "
            f"with logits at most {compared.difference_logits.max():.1e} apart."
        )
