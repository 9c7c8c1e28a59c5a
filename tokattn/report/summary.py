"""The pieces of a report that every sweep shares."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tokattn.measure import fits as laws
from tokattn.measure import quantities
from tokattn.measure.fits import PowerLaw
from tokattn.measure.quantities import Interval, Row, Timing
from tokattn.report import figures
from tokattn.report.content import Table
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

# The axes of a sweep. Where one follows from others, a label leaves out the later.
LABEL_ORDER = (
    *("attention", "context", "kernel", "seed", "d_model", "kv_heads", "position", "dtype", "window"),
    *("decoding", "weight_format", "cache_dtype", "batch", "concurrency"),
)
# How far from a line a size may lie, as a share of its rise. Resident memory is less exact than the rest.
LINE_WITHIN, MEASURED_LINE_WITHIN = 0.01, 0.05
FITTED_FROM_BYTES = 24e6  # in a smaller rise, its error of a few megabytes would be what is fitted
EXACTLY_MEASURED = ("kv_measured_bytes",)
ON_EACH_DEVICE = {
    "weights_per_device_bytes": "weights",
    "kv_per_device_bytes": "KV cache",
    "prefill_communication_bytes": "received in prefill",
    "decode_communication_bytes": "received in a decode step",
}


def series(table: "pd.DataFrame", *besides: str) -> figures.Series:
    """One series for each combination of the axes other than these."""
    return figures.series(table, [axis for axis in LABEL_ORDER if axis in table and axis not in besides])


def named(label: str, sentence: str) -> str:
    return f"{label}: {sentence}" if label else sentence[0].upper() + sentence[1:]


def table_of(name: str, title: str, table: "pd.DataFrame", headers: Mapping[str, str]) -> Table:
    """A table that starts with the context and whichever other axes vary."""
    varying = [axis for axis in table if axis in LABEL_ORDER and table[axis].nunique(dropna=False) > 1]
    # An axis has not been varied if it is only empty where it does not apply, or follows the dtype.
    axes = ["context", *(axis for axis in varying if axis == "window" or table[axis].nunique() > 1)]
    if "cache_dtype" in axes and (table.cache_dtype.fillna(table.dtype) == table.dtype).all():
        axes.remove("cache_dtype")
    timed = any(f"{column.removesuffix('_s')}_low_s" in table for column in headers)
    return Table(
        name,
        title,
        table,
        {axis: axis for axis in axes} | dict(headers) | ({"noisy": "noisy"} if timed else {}),
    )


def mesh_table(table: "pd.DataFrame") -> list[Table]:
    return [table_of("mesh", "On each device", table, ON_EACH_DEVICE)] if "devices" in table else []


def kv_heads_follow_width(table: "pd.DataFrame") -> bool:
    """Whether KV heads only grew with the width, and were not swept themselves."""
    return bool((table.groupby("d_model").kv_heads.nunique() <= 1).all())


def growth(law: PowerLaw) -> str:
    """Of attention's compiled memory over the context."""
    if law.constant is None and law.high < 1:  # a kernel's blocks may still be widening
        return f"no faster than linearly over {law.start:,}–{law.stop:,} tokens"
    return f"as {law}"


def fit(part: "pd.DataFrame", column: str, x: str = "context") -> PowerLaw | None:
    lengths, values = part[x].tolist(), part[column].astype(float).tolist()
    if column.endswith("_s"):
        timings = [Timing.of(row, column.removesuffix("_s")) for row in part.to_dict("records")]
        return laws.timed_power_law(lengths, values, [timing.rounds if timing else () for timing in timings])
    if not column.endswith("_bytes"):
        return laws.power_law(lengths, values)
    within = LINE_WITHIN
    is_resident = "peak_method" in part and (part.peak_method == "resident").any()
    if is_resident and "_measured_" in column and column not in EXACTLY_MEASURED:
        within, values = (
            MEASURED_LINE_WITHIN,
            [value if value >= FITTED_FROM_BYTES else 0 for value in values],
        )
    return laws.line(lengths, values, within) or laws.power_law(lengths, values)


def ratio(column: str, row: Mapping[str, Any], base: Mapping[str, Any]) -> Interval | None:
    """Of two rows of one sweep. What was not timed has no width."""
    ours, theirs = (Timing.of(one, column.removesuffix("_s")) for one in (row, base))
    if ours and theirs:
        return ours.over(theirs, in_turns=row.get("timing_group") == base.get("timing_group"))
    if is_missing(row.get(column)) or is_missing(base.get(column)) or not base[column]:
        return None
    return Interval(*3 * [row[column] / base[column]])


def partners(table: "pd.DataFrame", row: Mapping[str, Any], *besides: str) -> "pd.DataFrame":
    """The rows that differ from one only in these axes. An axis that does not apply matches any value."""
    for axis in LABEL_ORDER:
        if axis not in besides and not is_missing(row.get(axis)):
            table = table[(table[axis] == row[axis]) | table[axis].isna()]
    return table


def ratio_text(found: Interval) -> str:
    spread = f" ({found.low:.3g} to {found.high:.3g})" if found.low < found.high else ""
    return f"{found.middle:.3g}×{spread}"


def fits(parts: figures.Series, columns: Iterable[str], x: str = "context") -> "pd.DataFrame":
    import pandas as pd

    found = [(column, label, fit(part, column, x)) for column in columns for label, part in parts]
    rows = [{"quantity": column, "series": label, **vars(law)} for column, label, law in found if law]
    names = ["quantity", "series", "exponent", "low", "high", "start", "stop", "constant"]
    return pd.DataFrame(rows, columns=names).rename(columns={"constant": "constant_bytes"})


def fits_table(frame: "pd.DataFrame") -> list[Table]:
    shown = frame.assign(**{name: frame[name].map("{:z.2f}".format) for name in ("exponent", "low", "high")})
    shown["constant_bytes"] = shown.constant_bytes.replace(0, None)
    shown["series"] = shown.series.replace("", None)
    headers = {
        "quantity": "quantity",
        "series": "series",
        "exponent": "exponent",
        "low": "from",
        "high": "to",
    }
    headers |= {"start": "fitted from", "stop": "to", "constant_bytes": "a line, plus"}
    return [Table("exponents", "Fitted exponents", shown, headers)] if len(frame) else []


def variant_settings(variants: Iterable[str]) -> Iterator[str]:
    """Of a variant's settings only the window is a column, and a default may not suit the model."""
    if tuned := [variant for variant in variants if "=" in variant]:
        yield f"Attention settings: {'; '.join(tuned)}."


def kv_agreement(table: "pd.DataFrame") -> Iterator[str]:
    both = table.dropna(subset=["kv_predicted_bytes", "kv_measured_bytes"])
    if len(both):
        equal = int((both.kv_predicted_bytes == both.kv_measured_bytes).sum())
        yield f"The KV cache's buffers equal the formula to the byte in {equal} of {len(both)} rows."


def is_timed_once(row: Row) -> bool:
    return any(len(timing.rounds) == 1 for timing in quantities.timings(row).values())


def threads_note(table: "pd.DataFrame") -> str | None:
    if "threads" not in table or "rounds" not in table or table.threads.isna().all():
        return None
    if (threads := table.threads.max()) == 1:
        return "Timed on one thread, which repeats best; timing.threads=all uses every core."
    return f"Timed on {threads:.0f} threads, which is noisier than one."


def prediction_errors(table: "pd.DataFrame") -> Iterator[str]:
    for name, phase in (("prefill", "prefill"), ("decode_per_token", "decoding")):
        if {f"{name}_predicted_s", f"{name}_s"} <= set(table):
            errors = (table[f"{name}_predicted_s"] / table[f"{name}_s"] - 1).abs().dropna()
            if len(errors):
                mean, worst = errors.mean(), errors.max()
                yield f"Predictions of {phase} are {mean:.0%} off on average, and {worst:.0%} at worst."


def caveats(table: "pd.DataFrame") -> list[str]:
    """What a reader should know before trusting the numbers."""

    def count(column: str) -> int:
        return int(table[column].eq(True).sum()) if column in table else 0

    notes = []
    if "noisy" in table and (noisy := table.noisy.notna().sum()):
        notes.append(
            f"{noisy} of {len(table)} rows have a time whose error bars end over "
            f"{quantities.NOISY_RATIO:g}× apart: see the noisy column."
        )
    if single := sum(is_timed_once(row) for row in table.to_dict("records")):
        notes.append(f"{single} rows were timed in one round, so their bars leave out the machine's drift.")
    notes += prediction_errors(table)
    if threads := threads_note(table):
        notes.append(threads)
    if cached := count("fits_processor_cache"):
        notes.append(
            f"In {cached} of {len(table)} rows, what a step must read fits in the processor's cache, "
            "which makes decoding quicker there."
        )
    if beaten := count("beats_ceiling"):
        notes.append(f"{beaten} rows were faster than a ceiling's probe, so their share of it is left empty.")
    if "left_out" in table:
        notes += [f"Some columns were left out: {reason}." for reason in table.left_out.dropna().unique()]
    if count("emulated_dtype"):
        notes.append("This GPU emulates bfloat16 with float32 copies, which no formula counts: use float16.")
    if beyond := count("past_model_limit"):
        notes.append(
            f"{beyond} of {len(table)} rows are longer than the context that the model was made for."
        )
    if (table.isolation == "in_process").any():
        notes.append(
            "Measured in the calling process: a peak under its earlier high-water mark is left empty."
        )
    return notes
