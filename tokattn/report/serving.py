"""The report of an estimate that predicts a server: its speeds, its prices, and why output costs more."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.theory.times.passes import PARTS
from tokattn.units import human_bytes, human_seconds, human_usd, rounded

if TYPE_CHECKING:
    import pandas as pd

LIST_PRICE_RATIO = 5  # Anthropic's output price over its input price
FORMATS = {"weight_format": "weights in", "cache_dtype": "cache in"}


def ranged(column: str, header: str) -> dict[str, str]:
    name, _, unit = column.rpartition("_")
    return {column: header, f"{name}_low_{unit}": "from", f"{name}_high_{unit}": "to"}


SPEEDS = {
    "largest_concurrency": "room for",
    **ranged("per_output_token_s", "each token"),
    "per_output_token_roofline_s": "floor",
    **ranged("first_token_s", "first token"),
    "output_tokens_per_s": "all output",
}
PRICES = {
    **ranged("million_input_tokens_usd", "input"),
    "million_cached_tokens_usd": "cached",
    **ranged("million_output_tokens_usd", "output"),
    "output_to_input_ratio": "output to input",
}
SPLIT = {f"per_output_token_{part}_s": part for part in PARTS}


def subject(row: Any) -> str:
    return f"{row.model} on {'one' if row.tensor == 1 else f'{row.tensor:.0f} ×'} {row.hardware}"


def prices(table: "pd.DataFrame", where: str) -> list[Table]:
    if (priced := table.dropna(subset="million_output_tokens_usd")).empty:
        return []
    title = f"Predicted cost of a million tokens of {where}, at {rate(priced.iloc[0])}"
    return [summary.table_of("prices", title, table, FORMATS | PRICES)]


def rate(row: Any) -> str:
    return f"{human_usd(row.hourly_price_usd)} a device-hour"


def report(table: "pd.DataFrame", notes: list[str]) -> Report:
    first, predicted = table.iloc[0], table.dropna(subset="per_output_token_s")
    if predicted.empty:
        return Report(
            ["Nothing can be predicted without a variant's costs and a rate for the dtype.", *notes]
        )
    where = f"{subject(first)}, answering in {first.new_tokens:,} tokens"
    fitting = predicted[predicted.largest_concurrency > 0]
    lead = fitting[fitting.context == fitting.context.quantile(0.5, interpolation="lower")]
    title = f"{subject(first)}, in {' or '.join(table.weight_format.unique())}: predicted"
    speeds = f"Predicted speeds of {where}"
    if len(fitting) < len(predicted):
        speeds += ". Where there is room for 0, it does not fit"
    return Report(
        [
            f"All is predicted, for {where}, at {rate(first)}.",
            *(
                summary.named(label, " ".join(findings(part)))
                for label, part in (summary.series(lead, "concurrency") if len(lead) else ())
            ),
            *notes,
        ],
        [
            summary.table_of("serving", speeds, table, FORMATS | SPEEDS),
            *prices(table, where),
            summary.table_of(
                "split", f"An output token's predicted time, in {where}", table, FORMATS | SPLIT
            ),
        ],
        [price_chart(fitting, title), ratio_chart(fitting, title)] if len(fitting) else [],
    )


def findings(part: "pd.DataFrame") -> Iterator[str]:
    ends = part.sort_values("concurrency").iloc[[0, -1]].drop_duplicates("concurrency")
    last = ends.iloc[-1]
    yield (
        f"the weights take {human_bytes(last.weights_bytes)} in {last.weight_format}, and there is room for "
        f"{last.largest_concurrency:,.0f} requests with prompts of {last.context:,} tokens."
    )
    for row in ends.itertuples():
        speed, slowest, fastest = (
            1 / one
            for one in (row.per_output_token_s, row.per_output_token_high_s, row.per_output_token_low_s)
        )
        soonest, latest = map(human_seconds, (row.first_token_low_s, row.first_token_high_s))
        paid_in, paid_out = map(human_usd, (row.million_input_tokens_usd, row.million_output_tokens_usd))
        yield (
            f"With {row.concurrency:,} at a time, each gets {rounded(speed)} tokens a second "
            f"({rounded(slowest)} to {rounded(fastest)}), the first after {soonest} to {latest}. "
            f"In all that is {rounded(row.output_tokens_per_s)} a second, at {paid_in} for a million input "
            f"tokens and {paid_out} for output."
        )


def price_chart(table: "pd.DataFrame", title: str) -> Chart:
    figure, (ax,) = figures.panels(1)
    parts = summary.series(table, "concurrency")
    for index, (_, part) in enumerate(parts):
        part, look = part.sort_values("concurrency").drop_duplicates("running_requests"), figures.style(index)
        speed, price = 1 / part.per_output_token_s, part.million_output_tokens_usd
        ax.plot(speed, price, **look, **figures.DOT)
        # A slower token is also a dearer one, so the range runs along a diagonal.
        speeds = [1 / part.per_output_token_high_s, 1 / part.per_output_token_low_s]
        prices = [part.million_output_tokens_high_usd, part.million_output_tokens_low_usd]
        ax.plot(speeds, prices, color=look["color"], linewidth=0.8, alpha=0.35)
        # The first line is numbered throughout, and the others where they end, which memory may decide.
        numbered = list(zip(part.running_requests, speed, price, strict=True))
        for count, *place in numbered[-1 if index else 0 :]:
            ax.annotate(f"{count:,.0f}", tuple(place), xytext=(5, -9), textcoords="offset points", fontsize=8)
    ax.set_title(figures.literal(title), fontsize=10, loc="left")
    ax.set_xlabel("output tokens a second, for each user", fontsize=9)
    ax.set_ylabel(f"a million output tokens,\nat {rate(table.iloc[0])}", fontsize=9)
    figures.format_axis(ax, "x", "")
    figures.format_axis(ax, "y", "_usd")
    figures.legend(figure, [label for label, _ in parts])
    caption = (
        f"More requests at a time, as numbered, are cheaper and slower. Answers have "
        f"{table.new_tokens.iloc[0]:,} tokens, and input is paid for on top. Pale lines are the ranges."
    )
    return Chart("price", caption, figure)


def ratio_chart(table: "pd.DataFrame", title: str) -> Chart:
    figure, (ax,) = figures.panels(1)
    parts = summary.series(table, "context")
    ax.axhline(LIST_PRICE_RATIO, color=figures.INK, **figures.DASHED)
    for index, (_, part) in enumerate(parts):
        beside = part.context * 1.04 ** (index - (len(parts) - 1) / 2)  # or the ranges would hide each other
        ends = part.output_to_input_low_ratio, part.output_to_input_high_ratio
        ax.vlines(beside, *ends, color=figures.style(index)["color"], linewidth=1, alpha=0.45)
    figures.scaling(ax, parts, "context", title, "output_to_input_ratio")
    ax.set_xlabel("prompt (tokens)", fontsize=9)
    ax.set_ylabel("output's cost over input's", fontsize=9)
    figures.legend(figure, [label for label, _ in parts], promised=f"price lists, {LIST_PRICE_RATIO}×")
    caption = (
        "A prompt's tokens share each read of the weights. An answer's share it only with other requests, "
        "and each reads its whole cache. Lines meet where memory limits how many requests run. "
        "Pale bars are the ranges."
    )
    return Chart("output_to_input", caption, figure)
