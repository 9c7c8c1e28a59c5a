"""The context sweep across attention variants, set against full attention, with a picture of each mask."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from tokattn.attention import picture
from tokattn.attention.mask_variant import MaskVariant
from tokattn.experiments.compare import ratio
from tokattn.experiments.context_sweep import ContextSweep
from tokattn.experiments.runner import summary
from tokattn.measure.point import Row
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table

if TYPE_CHECKING:
    import pandas as pd

PICTURED_TOKENS = 4096
COMPARED = {
    "attention_s": "attention alone",
    "prefill_s": "prefill",
    "decode_per_token_s": "decode",
    "kv_measured_bytes": "cache",
    "attention_flops": "attention FLOPs",
}


class Variants(ContextSweep):
    def contexts(self, platform: str) -> list[int]:
        return super().contexts(platform)[-4:]

    def notes(self) -> Row:
        length = min(max(point.context for point in self.points), PICTURED_TOKENS)
        masks = [variant for variant in self.variants() if isinstance(variant, MaskVariant)]
        levels = {
            repr(one): np.ceil(255 * self.ask(picture.density, one, length)).astype(np.uint8) for one in masks
        }
        return {
            "mask_tokens": length,
            "masks": {name: pixels.tobytes().hex() for name, pixels in levels.items()},
        }

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        report, notes = super().report(table, description), description["notes"]
        report.findings = [
            *findings(table),
            *summary.variant_settings(description["settings"]["variants"]),
            *summary.kv_agreement(table),
            *summary.caveats(table),
        ]
        report.tables[:0] = against_full_table(table)
        if masks := notes["masks"]:
            figure, axes = figures.panels(len(masks), columns=4)
            figure.set_figheight(1.1 * figure.get_figheight())  # square panels crowd their titles
            for ax, (name, levels) in zip(axes, masks.items(), strict=True):
                pixels = np.frombuffer(bytes.fromhex(levels), np.uint8) / 255
                picture.draw(ax, pixels.reshape(round(pixels.size**0.5), -1), notes["mask_tokens"], name)
            report.charts.append(Chart("masks", "The keys that each query sees.", figure))
        return report


def full_beside(table: "pd.DataFrame", row: "pd.Series") -> "pd.Series | None":
    """The row of full attention that differs in nothing else: by the same kernel, or else by the fastest."""
    others = [axis for axis in Variants.keys if axis not in ("attention", "window", "kernel", "cache_dtype")]
    full = table[(table.attention == "full") & (table[others] == row[others]).all(axis=1)]
    full = full.dropna(subset="prefill_s")
    if row.kernel != "own":  # which may keep a dtype of its own, too
        full = full[full.cache_dtype == row.cache_dtype]
    full = full.assign(narrowed=full.cache_dtype != row["dtype"], other=full.kernel != row.kernel)
    return full.sort_values(["narrowed", "other", "prefill_s"]).iloc[0] if len(full) else None


def longest(part: "pd.DataFrame") -> "pd.DataFrame":
    """A series' longest row that was timed, if there is one."""
    return part.dropna(subset="prefill_s").sort_values("context").tail(1)


def against_full_table(table: "pd.DataFrame") -> list[Table]:
    import pandas as pd

    rows = [
        {
            **row,
            **{f"{column}_ratio": ratio(column, row, full).get("to_baseline_ratio") for column in COMPARED},
        }
        for _, part in summary.series(table, "context")
        for _, row in longest(part).iterrows()
        if (full := full_beside(table, row)) is not None
    ]
    if len(rows) < 2:
        return []
    headers = {f"{column}_ratio": name for column, name in COMPARED.items()}
    return [summary.table_of("against_full", "Against full attention", pd.DataFrame(rows), headers)]


def findings(table: "pd.DataFrame") -> Iterator[str]:
    for label, part in summary.series(table, "context"):
        for _, row in longest(part).iterrows():
            law, full = summary.fit(part, "attention_s"), full_beside(table, row)
            sentences = [f"attention's time grows as {law}."] if law else []
            if full is not None and row.attention != "full":
                sentences.append(
                    f"Against full attention at {row.context:,} tokens: {', '.join(shares(row, full))}."
                )
            if sentences:
                yield summary.named(label, " ".join(sentences))


def shares(row: "pd.Series", full: "pd.Series") -> Iterator[str]:
    for column, name in COMPARED.items():
        if "to_baseline_ratio" in (found := ratio(column, row, full)):
            unclear = "low_ratio" in found and found["low_ratio"] <= 1 <= found["high_ratio"]
            yield f"{name} {found['to_baseline_ratio']:.2g}×" + " (within the spread)" * bool(unclear)
