"""Numbers as people read them. A column's name ends in its unit. Prefixes are decimal: 1 GB is 10⁹ bytes."""

import math
from numbers import Real
from typing import Any

PREFIXES = {-3: "n", -2: "µ", -1: "m", 0: "", 1: "k", 2: "M", 3: "G", 4: "T", 5: "P", 6: "E"}


def rounded(value: float) -> str:
    """Three significant digits, without an exponent for everyday sizes."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def with_prefix(value: float, unit: str, smallest: int = 0, largest: int = 6) -> str:
    power = math.floor(math.log10(abs(float(f"{value:.3g}"))) / 3) if value else 0
    power = min(max(power, smallest), largest)
    return f"{rounded(value / 1000**power)} {PREFIXES[power]}{unit}".strip()


def human_bytes(value: float) -> str:
    return with_prefix(value, "B")


def human_seconds(value: float) -> str:
    return with_prefix(value, "s", smallest=-3, largest=0)


def human_usd(value: float) -> str:
    """Cents always, and three significant digits of a smaller sum."""
    digits = 2 if abs(value) >= 1 or not value else 2 - math.floor(math.log10(abs(value)))
    whole, _, fraction = f"{value:,.{digits}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


FORMATS = {
    "_bytes_per_s": lambda value: with_prefix(value, "B/s"),
    "_flops_per_s": lambda value: with_prefix(value, "FLOP/s"),
    "_per_s": lambda value: f"{rounded(value)}/s",
    "_bytes": human_bytes,
    "_flops": lambda value: with_prefix(value, "FLOP"),
    "_s": human_seconds,
    "_share": lambda value: f"{rounded(100 * value)}%",
    "_ratio": lambda value: f"{rounded(value)}×",
    "_usd": human_usd,
    "params": lambda value: with_prefix(value, "").replace("G", "B"),
}


def is_missing(value: Any) -> bool:
    import pandas as pd

    return pd.api.types.is_scalar(value) and bool(pd.isna(value))


def human(column: str, value: Any) -> str:
    """What was not measured is empty."""
    if is_missing(value):
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return {"True": "yes", "False": "no"}[str(value)] if "bool" in type(value).__name__ else str(value)
    if not math.isfinite(value):
        return str(value)
    for suffix, show in FORMATS.items():
        if column.endswith(suffix):
            return show(float(value))
    return f"{float(value):,.0f}" if float(value).is_integer() else rounded(float(value))
