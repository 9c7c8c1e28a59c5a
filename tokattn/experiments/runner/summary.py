"""The pieces of a report that every sweep shares."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from tokattn.experiments.runner.sweep import Sweep
from tokattn.measure import timing
from tokattn.measure.fits import PowerLaw, power_law
from tokattn.report import figures
from tokattn.report.content import Table
from tokattn.report.record import Row
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

LABEL_ORDER = ("attention", *(axis for axis in Sweep.keys if axis != "attention"))


def series(table: "pd.DataFrame", *besides: str) -> figures.Series:
    """One series for each combination of the axes other than these."""
    return figures.series(table, [axis for axis in LABEL_ORDER if axis not in besides])


def named(label: str, sentence: str) -> str:
    return f"{label}: {sentence}" if label else sentence[0].upper() + sentence[1:]


def table_of(name: str, title: str, table: "pd.DataFrame", headers: Mapping[str, str]) -> Table:
    """A table that starts with the context and whichever other axes vary."""
    axes = [axis for axis in Sweep.keys if axis == "context" or table[axis].nunique(dropna=False) > 1]
    if "cache_dtype" in axes and (table.cache_dtype == table.dtype).all():
        axes.remove("cache_dtype")
    timed = any(f"{column.removesuffix('_s')}_low_s" in table for column in headers)
    return Table(
        name,
        title,
        table,
        {axis: axis for axis in axes} | dict(headers) | ({"noisy": "noisy"} if timed else {}),
    )


def fit(part: "pd.DataFrame", column: str, x: str = "context") -> PowerLaw | None:
    return power_law(part[x].tolist(), part[column].astype(float).tolist())


def fits(parts: figures.Series, columns: Iterable[str], x: str = "context") -> "pd.DataFrame":
    import pandas as pd

    laws = [(column, label, fit(part, column, x)) for column in columns for label, part in parts]
    rows = [{"quantity": column, "series": label, **vars(law)} for column, label, law in laws if law]
    return pd.DataFrame(rows, columns=["quantity", "series", "exponent", "low", "high", "start", "stop"])


def fits_table(frame: "pd.DataFrame") -> list[Table]:
    shown = frame.assign(**{name: frame[name].map("{:z.2f}".format) for name in ("exponent", "low", "high")})
    shown["series"] = shown.series.replace("", None)
    headers = {
        "quantity": "quantity",
        "series": "series",
        "exponent": "exponent",
        "low": "95% from",
        "high": "to",
    }
    headers |= {"start": "fitted from", "stop": "to"}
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
    timed = any(not is_missing(row[f"{name}_s"]) for name in timing.names(row))
    return timed and not row.get("rounds", 1) > 1


def caveats(table: "pd.DataFrame") -> list[str]:
    """What a reader should know before trusting the numbers."""

    def count(column: str) -> int:
        return int(table[column].eq(True).sum()) if column in table else 0

    notes = []
    if "noisy" in table and (noisy := table.noisy.notna().sum()):
        notes.append(
            f"{noisy} of {len(table)} rows have a noisy time, with bars over {timing.NOISY_RATIO:g}× apart: "
            "see the noisy column."
        )
    if single := sum(is_timed_once(row) for row in table.to_dict("records")):
        notes.append(f"{single} rows were timed in one round, so their bars leave out the machine's drift.")
    if cached := count("fits_processor_cache"):
        notes.append(
            f"In {cached} of {len(table)} rows, weights and KV fit in the processor's cache, "
            "so decoding can beat the main-memory ceiling there."
        )
    if beyond := count("past_model_limit"):
        notes.append(
            f"{beyond} of {len(table)} rows are longer than the context that the model was made for."
        )
    if (table.isolation == "in_process").any():
        notes.append(
            "Measured in the calling process: a peak under its earlier high-water mark is left empty."
        )
    return notes
