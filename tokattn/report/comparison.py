"""Which rows of two runs belong together, their ratios, and what tells the runs apart."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tokattn.errors import UserError
from tokattn.measure.quantities import Row, key_of
from tokattn.units import is_missing

if TYPE_CHECKING:
    import pandas as pd

# These axes may not apply to a row, and may follow from others: only some variants have a window.
DEPENDENT_AXES = ("window", "kv_heads", "position", "weight_format", "cache_dtype", "kernel")
# An axis comes after those that it can follow from.
AXES = (
    *("attention", "d_model", "dtype", "context", "batch", "concurrency", "decoding", "seed"),
    *DEPENDENT_AXES,
)
# A series runs along these keys. Any other key that is swept starts a series of its own.
ALONG = ("context", "seed", "up_to_tokens", "depth_share", "shared_share", "line", "token_index", "merge")

NAMED = ("model", "attention", "hardware")  # columns that name a whole group of settings
OPEN_GROUPS = ("model.", "attention.", "attention_settings.")  # where a missing setting means the default
# Stored beside the settings, but no user sets these.
NOT_SETTINGS = ("sweep", "variants", "weights", "estimates", "target_hardware", "programs_version")


class Run(NamedTuple):
    table: "pd.DataFrame"
    description: Row


class Pair(NamedTuple):
    point: Row  # the keys that say where in the sweep it is
    series: Row  # those of them that say which series it is on
    baseline: Row  # empty if the row has no partner
    row: Row  # empty if the baseline's row has no partner


def compared_rows(run: Run) -> list[Row]:
    """The run's rows without their empty cells. Of a training curve, only the end."""
    records = run.table.to_dict("records")
    rows = [{name: value for name, value in row.items() if not is_missing(value)} for row in records]
    if "step" not in run.description["keys"]:
        return rows
    keys = [key for key in run.description["keys"] if key != "step"]
    ends = {key_of(row, keys): row for row in sorted(rows, key=lambda row: row["step"])}
    planned = run.description["settings"].get("train", {}).get("steps", 0)
    return [_final(row, keys, planned) for row in ends.values()]


def _final(row: Row, keys: Sequence[str], planned_steps: int) -> Row:
    if row["status"] != "ok" or row["step"] >= planned_steps:
        return row
    # A loss from half way must not pass for a final one.
    place = {key: row[key] for key in keys if key in row}
    return place | {"status": f"stopped at step {row['step']:,} of {planned_steps:,}"}


def swept_keys(keys: Sequence[str], *runs: Sequence[Row]) -> list[str]:
    """The keys that are needed to tell a run's rows apart. One that only follows from others is not."""
    swept: list[str] = []
    for key in [*(key for key in keys if key not in AXES), *(key for key in AXES if key in keys)]:
        if any(_distinct(rows, [*swept, key]) > _distinct(rows, swept) for rows in runs):
            swept.append(key)
    return [key for key in keys if key in swept]


def _distinct(rows: Sequence[Row], keys: Sequence[str]) -> int:
    return len({key_of(row, keys) for row in rows})


def _applies(row: Row, key: str) -> bool:
    return key in row and (key, row[key]) != ("kernel", "own")


def changed_keys(baseline: Row, row: Row, keys: Sequence[str]) -> list[str]:
    """Those that apply to both rows, with different values."""
    return [
        key for key in keys if _applies(baseline, key) and _applies(row, key) and baseline[key] != row[key]
    ]


def pairs(baseline: Run, other: Run) -> list[Pair]:
    """Rows pair if they agree on the swept keys. A row without a partner comes as a pair with one side."""
    keys = list(dict.fromkeys([*baseline.description["keys"], *other.description["keys"]]))
    bases, rows = compared_rows(baseline), compared_rows(other)
    swept = swept_keys(keys, bases, rows)
    if lacking := [key for key in swept if key not in baseline.table or key not in other.table]:
        raise UserError(
            f"the folders' rows cannot be paired, as only one has the column {lacking[0]}: "
            "compare runs of the same experiment"
        )
    strict = [key for key in swept if key not in DEPENDENT_AXES]
    candidates = defaultdict(list)
    for base in bases:
        candidates[key_of(base, strict)].append(base)

    found = []
    for row in rows:
        partners = [base for base in candidates[key_of(row, strict)] if not changed_keys(base, row, swept)]
        found += [(base, row) for base in partners or [{}]]
    taken = {key_of(base, swept) for base, _ in found if base}
    found += [(base, {}) for base in bases if key_of(base, swept) not in taken]
    return [_placed(base, row, keys, swept) for base, row in found]


def _placed(baseline: Row, row: Row, keys: Sequence[str], swept: Sequence[str]) -> Pair:
    point = {}
    for key in keys:
        values = {side[key] for side in (baseline, row) if _applies(side, key)}
        if len(values) == 1 and key in (*swept, "context", "step"):
            point[key] = values.pop()
    series = {key: value for key, value in point.items() if key in swept and key not in ALONG}
    return Pair(point, series, baseline, row)


def ratio(quantity: str, row: Row, baseline: Row) -> Row:
    """The range sets the low end of one side's error bars against the high end of the other's."""
    value, base = row.get(quantity), baseline.get(quantity)
    columns = {"value": value, "baseline": base}
    for side, where in [(row, "this folder"), (baseline, "the baseline")]:
        if is_missing(side.get(quantity)):
            return columns | {"status": "skipped", "reason": f"{_why_missing(side)} in {where}"}
    if not base:
        return columns | {"status": "skipped", "reason": "the baseline is 0"}
    columns["to_baseline_ratio"] = row[quantity] / base
    name = quantity.removesuffix("_s")
    low, high = f"{name}_low_s", f"{name}_high_s"
    if quantity.endswith("_predicted_s") or "prefill_weights_s" in row:  # a split, which only an estimate has
        return columns | {"is_predicted": True}  # its range is no error bar: two predictions err together
    # A single sample has bars of no width, which would make any difference look certain.
    if all(low in side and 0 < side[low] < side[high] for side in (row, baseline)):
        columns["low_ratio"] = row[low] / baseline[high]
        columns["high_ratio"] = row[high] / baseline[low]
        columns["rounds"] = min(_rounds(side, name) for side in (row, baseline))
    return columns


def _why_missing(row: Row) -> str:
    if not len(row):
        return "no partner"
    status = row.get("status", "ok")
    return "no value" if status == "ok" else status


def _rounds(row: Row, name: str) -> int:
    medians = row.get(f"{name}_rounds_s")
    return len(medians) if isinstance(medians, list) else 1


def ratio_rows(pair: Pair, keys: Sequence[str], quantities: Sequence[str]) -> Iterator[Row]:
    changed = changed_keys(pair.baseline, pair.row, keys)
    changes = [f"{key} {_exact(pair.baseline[key])} to {_exact(pair.row[key])}" for key in changed]
    place = {
        "point": _words(pair.point) or "all",
        "series": _words(pair.series) or None,
        "seed": pair.point.get("seed"),
        "changed": ", ".join(changes) or None,
    }
    sides = [side for side in (pair.baseline, pair.row) if side]
    failed = any(side["status"] != "ok" for side in sides)
    for quantity in quantities:
        # Not every quantity belongs to every row, and one that neither row has is no gap.
        if failed or len(sides) == 1 or any(quantity in side for side in sides):
            yield {"quantity": quantity, **place, **ratio(quantity, pair.row, pair.baseline)}


def _exact(value: Any) -> str:
    return f"{value:,.12g}" if isinstance(value, int | float) else str(value)


def _words(values: Row) -> str:
    return ", ".join(f"{key} {_exact(value)}" for key, value in values.items())


def _text(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _flattened(nested: Row, prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif key != "_target_":  # it changes when code moves
            flat[prefix + key] = _text(value)
    return flat


def _asked_for(run: Run, axis: str) -> str:
    """What the settings say of an axis. Its list comes before its plain setting."""
    settings = run.description["settings"]
    listed = settings.get("sweep", {}).get(axis)
    values = listed if isinstance(listed, list) else [listed]
    if values == [None]:
        values = [settings.get(axis)]
    return _text(values[0] if len(values) == 1 else values)


def _ran_with(run: Run, columns: Sequence[str]) -> dict[str, str]:
    """The columns' values in the rows that they apply to."""
    rows, found = compared_rows(run), {}
    for column in columns:
        values = list(dict.fromkeys(_text(row[column]) for row in rows if _applies(row, column)))
        if (asked := _asked_for(run, column)) in values:  # the others are variants that bring their own
            found[column] = asked
        elif values:
            found[column] = values[0] if len(values) == 1 else _text(values)
    return found


def _settings(run: Run) -> dict[str, str]:
    """Those that are not axes, which the rows state better."""
    hidden = (*NOT_SETTINGS, *(key for key in run.description["keys"] if key not in NAMED))
    found = _flattened(
        {key: value for key, value in run.description["settings"].items() if key not in hidden}
    )
    for block in ("hardware.gpu", "hardware.timing"):  # dozens of constants, which no one reads in a table
        if inside := [found.pop(key) for key in list(found) if key.startswith(f"{block}.")]:
            found[block] = hashlib.sha256(repr(inside).encode()).hexdigest()[:6]
    return found


def _variants(run: Run) -> dict[str, str]:
    """Each with its settings and, if it is a user's, a digest of its code."""
    listed = dict.fromkeys(run.description["notes"].get("variants", []))
    digests = run.description["settings"].get("variants", listed)
    texts = [f"{variant} {digest}" if digest else variant for variant, digest in digests.items()]
    return {"variants": "; ".join(texts)} if texts else {}


def circumstances(run: Run) -> dict[str, str]:
    """What can move the numbers, though it is not part of the question."""
    known = {key: run.description[key] for key in ("experiment", "commit") if run.description[key]}
    return _flattened(known) | _ran_with(run, ["threads"]) | _flattened(run.description["environment"])


def facts(run: Run, changed: Collection[str]) -> dict[str, str]:
    """All that may tell this run from another. `changed` has the keys that differ within some pair."""
    keys = [key for key in AXES if key in changed] + sorted(set(changed) - set(AXES))
    return _ran_with(run, ["model", "hardware", *keys]) | _settings(run) | _variants(run) | circumstances(run)


def differing(known: Collection[Mapping[str, str]]) -> list[str]:
    names = dict.fromkeys(name for one in known for name in one)
    return [name for name in names if len({one.get(name) for one in known}) > 1]


def labels(runs: Mapping[str, Run], known: Mapping[str, dict[str, str]]) -> dict[str, str]:
    """Names each run by the settings that differ, then by whatever else it takes, and last by its folder."""
    rows = list(known.values())
    names = [name for name in differing(rows) if _was_chosen(name, list(runs.values()), rows)]
    for name in differing(rows):
        if _distinct(rows, [*names, name]) > _distinct(rows, names):
            names.append(name)
    texts = [", ".join(f"{name}={row.get(name, 'default')}" for name in names) for row in rows]
    if not names:
        return {folder: folder for folder in known}
    return {
        folder: text if texts.count(text) == 1 else f"{text} ({folder})"
        for folder, text in zip(known, texts, strict=True)
    }


def _was_chosen(name: str, runs: Sequence[Run], known: Sequence[Row]) -> bool:
    """Whether a difference is the user's doing, rather than the consequence of another."""
    if name in (*NAMED, "device"):
        return True
    if name in AXES:
        return len({_asked_for(run, name) for run in runs}) > 1
    group = name.split(".")[0]
    if group in NAMED and _distinct(known, [group, name]) == _distinct(known, [group]):
        return False  # `model=small` says all that its layers and heads would
    stated = [name in _settings(run) for run in runs]
    # Elsewhere, a setting that only some runs have is one that came or went with a release.
    return any(stated) if name.startswith(OPEN_GROUPS) else all(stated)
