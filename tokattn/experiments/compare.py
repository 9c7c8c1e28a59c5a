"""Result folders side by side, as ratios to the first. Nothing is measured."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.report import comparison, ratios
from tokattn.report.comparison import Pair, Run
from tokattn.runner import record
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request, Settings, as_list
from tokattn.runner.results import Results, read_results

TIMES = ("attention_s", "prefill_s", "decode_per_token_s", "train_step_s")
SIZES = ("attention_compiled_bytes", "peak_measured_bytes", "kv_measured_bytes")
COMPILED = ("peak_compiled_bytes", "decode_compiled_bytes", "train_compiled_bytes", "kv_compiled_bytes")
SCORES = ("held_out_loss_nats", "loss_nats", "recall_share")
FORMULAS = (
    "kv_predicted_bytes",
    "serving_bytes",
    "peak_predicted_bytes",
    "prefill_roofline_s",
    "decode_per_token_roofline_s",
    "prefill_predicted_s",
    "decode_per_token_predicted_s",
)
SERVED = (
    "per_output_token_s",
    "output_tokens_per_s",
    "million_input_tokens_usd",
    "million_output_tokens_usd",
)
PAIRING_VERSION = 2  # in the identity, so that rows paired by other rules are never resumed


@dataclass
class CompareSettings(Settings):
    folders: Any
    quantities: Any


@dataclass(frozen=True)
class Paired:
    results: dict[str, Results]  # by folder, starting with the baseline
    pairs: dict[str, list[Pair]]  # by folder, without the baseline
    keys: list[str]
    quantities: list[str]
    notes: Row


def points(request: Request, device: Device) -> Plan:
    """Reads the folders and pairs their rows. All bad input is refused here."""
    results = read_folders(as_list(request.settings.folders), request.folder)
    if len(results) == 1 and next(iter(results.values())).experiment is None:
        raise UserError("the folder's experiment is not built in: to redraw it, run its own command again")
    runs = {name: Run(one.table, one.description) for name, one in results.items()}
    first, *others = runs
    pairs = {name: comparison.pairs(runs[first], runs[name]) for name in others}
    both = {name: [pair for pair in pairs[name] if pair.baseline and pair.row] for name in others}
    if alone := [name for name in others if not both[name]]:
        swept = ", ".join(dict.fromkeys(key for pair in pairs[alone[0]] for key in pair.point))
        raise UserError(
            f"{alone[0]} shares no point with the first folder, by {swept}: sweep the same values in both"
        )
    keys = runs[first].description["keys"]
    changed = {
        key
        for name in others
        for pair in both[name]
        for key in comparison.changed_keys(pair.baseline, pair.row, keys)
    }
    facts = {name: comparison.facts(run, changed) for name, run in runs.items()}
    notes = {
        "folders": facts,
        "labels": comparison.labels(runs, facts),
        "circumstances": comparison.differing([comparison.circumstances(run) for run in runs.values()]),
        "formats": {name: formats(run) for name, run in runs.items()},
        "unserved": [
            name for name, run in runs.items() if "serves" in run.table and run.table.serves.eq(False).any()
        ],
    }
    paired = Paired(results, pairs, keys, quantities(request.settings.quantities, list(runs.values())), notes)
    return Plan([Point(axes={}, inputs=paired, parts=())], digests(paired), notes=lambda: notes)


def formats(run: Run) -> str | None:
    """Of an estimate, whose weights may be in a format that no setting names."""
    if "weight_format" not in run.table:
        return None
    weights, cache = (
        "/".join(run.table[name].dropna().unique()) for name in ("weight_format", "cache_dtype")
    )
    return f"{run.table.model.iloc[0]} in {weights}, cache {cache}"


def read_folders(names: Sequence[str], output: Path) -> dict[str, Results]:
    given = [Path(name).expanduser().resolve() for name in names]
    paths = list(dict.fromkeys(job for path in given for job in jobs(path)))
    if not paths:
        raise UserError("compare needs folders=[FIRST,SECOND], a multirun's folder, or one folder to redraw")
    if output.resolve() in (*given, *paths):
        raise UserError(f"{output} is being compared: set another hydra.run.dir")
    root = Path(os.path.commonpath([path.parent for path in paths]))
    results = {str(path.relative_to(root)): read_results(path) for path in paths}
    if empty := [name for name, one in results.items() if not one.rows]:
        raise UserError(f"{empty[0]} holds no rows yet: finish that run, or list the folders without it")
    return results


def jobs(folder: Path) -> list[Path]:
    """A multirun's numbered folders in order. Any other folder stands for itself."""
    if (folder / record.RUN).exists():
        return [folder]
    numbered = [path for path in folder.glob("*/") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name)) or [folder]


def quantities(wanted: Any, runs: Sequence[Run]) -> list[str]:
    filled = [set(run.table.select_dtypes("number").dropna(axis=1, how="all")) for run in runs]
    # A run whose rows all failed lacks columns for that reason, which is reported, not passed over.
    whole = [names for names, run in zip(filled, runs, strict=True) if (run.table.status == "ok").any()]
    shared = sorted(set.union(*filled).intersection(*whole))
    compiled = COMPILED if any("target" in run.table for run in runs) else ()
    measured = [name for name in (*TIMES, *SIZES, *compiled, *SCORES) if name in shared]
    by_formula = [name for name in FORMULAS if name in shared]
    if "serving_bytes" in by_formula:
        by_formula.remove("peak_predicted_bytes")
    served = [name for name in SERVED if name in shared and "per_output_token_s" in shared]
    chosen = (measured or served or by_formula) if wanted is None else list(dict.fromkeys(as_list(wanted)))
    if unknown := [name for name in chosen if name not in shared]:
        raise UserError(f"{unknown[0]} is not in every folder: set quantities=[...] from {', '.join(shared)}")
    if not chosen and len(runs) > 1:
        raise UserError(f"set quantities=[...] to columns that every folder has: {', '.join(shared)}")
    return chosen


def digests(paired: Paired) -> Row:
    """What decides the rows besides the settings."""
    contents = {
        name: hashlib.sha256(json.dumps(one.rows).encode()).hexdigest()
        for name, one in paired.results.items()
    }
    return {"contents": contents} | ({"pairing_version": PAIRING_VERSION} if paired.pairs else {})


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    paired = point.inputs
    if not paired.pairs:
        ((name, only),) = paired.results.items()
        with record.claim(only.folder):
            only.draw(only.folder)
        yield {"quantity": "rows_redrawn", "point": "all", "folder": name, "value": len(only.table)}
    for folder, pairs in paired.pairs.items():
        for pair in pairs:
            for row in comparison.ratio_rows(pair, paired.keys, paired.quantities):
                yield row | {"folder": folder, "label": paired.notes["labels"][folder]}


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=ratios.report,
    settings=CompareSettings,
    keys=("quantity", "point", "folder"),
    columns=(
        "value",
        "baseline",
        *ratios.RATIOS,
        "label",
        "series",
        "changed",
        "seed",
        "rounds",
        "is_predicted",
    ),
    public_columns=("quantity",),
)
