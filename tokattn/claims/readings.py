"""The ways to take one number from an experiment's rows. Each also says what the number is of."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokattn.measure import fits
from tokattn.measure.quantities import Row
from tokattn.report import figures, summary
from tokattn.tokens.corpus import corpus_files
from tokattn.tokens.text import digest
from tokattn.units import human, roughly

if TYPE_CHECKING:
    import pandas as pd

NEAR_CEILING = 0.25
NEAR_LIMIT = 0.9  # of the model's context


class Reading(NamedTuple):
    ours: float
    basis: str
    interval: tuple[float, float] | None = None


class NotMeasurable(Exception):
    """These rows cannot settle the claim."""


def _having(rows: "pd.DataFrame", *columns: str) -> "pd.DataFrame":
    known = rows.reindex(columns=rows.columns.union(columns)).dropna(subset=list(columns))
    if known.empty:
        reasons = rows.reason.dropna()
        raise NotMeasurable(reasons.iloc[0] if len(reasons) else f"no such row has {' and '.join(columns)}")
    return known


def _one_series(rows: "pd.DataFrame", run: Row, *besides: str) -> tuple[str, "pd.DataFrame"]:
    """The first series, and its name. A mean over unlike points would describe none of them."""
    label, part = figures.series(rows, [key for key in run["keys"] if key not in besides])[0]
    model = [str(part.model.iloc[0])] if "model" in part else []
    return ", ".join(filter(None, [*model, label])), part


def value(rows: "pd.DataFrame", run: Row, column: str) -> Reading:
    label, part = _one_series(_having(rows, column), run)
    name, _, unit = column.rpartition("_")
    ends = part.reindex(columns=[f"{name}_{end}_{unit}" for end in ("low", "high")]).iloc[0]
    return Reading(part[column].iloc[0], label, tuple(ends) if ends.notna().all() else None)


def leading_share(rows: "pd.DataFrame", run: Row, top: str, bottom: str) -> Reading:
    """The time cancels in their ratio, so a ceiling must also be near enough to be what binds."""
    label, part = _one_series(_having(rows, top, bottom), run)
    above, below = (part[column].iloc[0] for column in (top, bottom))
    if max(above, below) < NEAR_CEILING:
        raise NotMeasurable(
            f"{label} is bound by overheads, at {max(above, below):.0%} of the nearer ceiling"
        )
    return Reading(above / below, f"{label}: {human(top, above)} against {human(bottom, below)}")


def total(rows: "pd.DataFrame", run: Row, column: str) -> Reading:
    return Reading(_having(rows, column)[column].sum(), f"{len(rows):,} rows")


def exponent(rows: "pd.DataFrame", run: Row, column: str) -> Reading:
    label, part = _one_series(_having(rows, column), run, "context")
    if not (law := summary.fit(part, column)):
        raise NotMeasurable(f"a fit needs {column} at {fits.FIT_POINTS} lengths")
    return Reading(law.exponent, f"{label}: {law}", (law.exponent - law.margin, law.exponent + law.margin))


def step_exponent(rows: "pd.DataFrame", run: Row) -> Reading:
    """Of a decode step's time, at the lengths where attention is most of its work."""
    known = _having(rows, "decode_flops")
    if (long := known[known.decode_attention_flops > known.decode_flops / 2]).empty:
        raise NotMeasurable("attention is under half of a step's work at every length")
    return exponent(long, run, "decode_per_token_s")


def overall_exponent(rows: "pd.DataFrame", run: Row, column: str) -> Reading:
    """From the shortest length to the longest, where `exponent` takes only the long end."""
    label, part = _one_series(_having(rows, column), run, "context")
    if not (crossing := fits.crossover(part.context.tolist(), part[column].tolist())):
        raise NotMeasurable(f"{column} has too few lengths to tell its linear term from its n² term")
    (start, first), (stop, last) = part.sort_values("context")[["context", column]].to_numpy()[[0, -1]]
    turn = f"the n² term leads from about {roughly(crossing)}"
    return Reading(
        np.log(last / first) / np.log(stop / start), f"{label}: {start:,.0f}–{stop:,.0f} tokens; {turn}"
    )


def price_ratio(rows: "pd.DataFrame", run: Row, model: str, price: str) -> Reading:
    listed = [one for one in run["settings"]["price_list"] if one["model"] == model and one.get(price)]
    if not listed or run["settings"]["prices"]:
        raise NotMeasurable(f"the bill has no listed {price} of {model}")
    dollars = listed[0][price], listed[0]["input_usd"]
    source = f"genai-prices {run['settings']['genai_prices']}"
    return Reading(dollars[0] / dollars[1], f"{model} in {source}: ${dollars[0]:g} against ${dollars[1]:g}")


def moved_share(rows: "pd.DataFrame", run: Row, layers: str) -> Reading:
    """Of the K and V vectors after a changed token, in the `first` layer or the `later` ones."""
    label, part = _one_series(_having(rows, "k_moved_shares"), run)
    row = part.iloc[0]
    moved = np.array([row.k_moved_shares, row.v_moved_shares])[..., int(row.changed_position) + 1 :] > 0
    if not (chosen := moved[:, :1] if layers == "first" else moved[:, 1:]).size:
        raise NotMeasurable("the model has no such layer, or the prompt no later token")
    return Reading(chosen.mean(), f"{label}: {chosen.sum():,} of {chosen.size:,} vectors")


def order_change(rows: "pd.DataFrame", run: Row, case: str) -> Reading:
    if rows.token_id.nunique() < 2:
        raise NotMeasurable("the text has only one order")
    return Reading(
        max(change[case] for change in rows.order_change), "the most that an output moves, of its length"
    )


def require_public(digests: Iterable[str]) -> None:
    own, sample = set(digests), set(map(digest, corpus_files("sample").values()))
    if not own or own & sample:
        raise NotMeasurable("it needs public text, not the built-in sample: add corpus=ntrex, or a folder")


def on_public_text(rows: "pd.DataFrame", run: Row, column: str) -> Reading:
    require_public(run["settings"]["corpus_sha256"].values())
    row = _having(rows, column).iloc[0]
    return Reading(row[column], f"{row.lines:,.0f} lines of {Path(run['settings']['corpus']).name}")


def recall_drop(rows: "pd.DataFrame", run: Row) -> Reading:
    known = _having(rows, "recall_share", "model_limit_tokens")
    limit = known.model_limit_tokens.iloc[0]
    recall = known[known.context <= limit].pivot_table("recall_share", "depth_share", "context").dropna()
    if recall.empty or not 2 * recall.columns[0] <= limit <= recall.columns[-1] / NEAR_LIMIT:
        raise NotMeasurable(f"recall needs a context under half the limit of {limit:,.0f}, and one near it")
    ends = recall.mean().iloc[[0, -1]]
    shares = " and ".join(f"{share:.0%} at {context:,}" for context, share in ends.items())
    prompts = len(recall) * known.trials.iloc[0]
    return Reading(
        ends.iloc[0] - ends.iloc[1], f"{known.model.iloc[0]} recalls {shares}, of {prompts:.0f} facts each"
    )


_ALL: Any = (
    value,
    leading_share,
    total,
    exponent,
    step_exponent,
    overall_exponent,
    price_ratio,
    moved_share,
    order_change,
    on_public_text,
    recall_drop,
)
READINGS: dict[str, Callable[..., Reading]] = {f.__name__: f for f in _ALL}
