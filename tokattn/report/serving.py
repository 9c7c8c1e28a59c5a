"""The report of an estimate that predicts a server: its speeds, its prices, and why output costs more."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tokattn.report import figures, summary
from tokattn.report.content import Chart, Report
from tokattn.theory.times.passes import PARTS
from tokattn.units import human, human_bytes, human_seconds, human_usd

if TYPE_CHECKING:
    import pandas as pd

LIST_PRICE_RATIO = 5  # Anthropic's output price over its input price
FORMATS = {"weight_format": "weights in", "cache_dtype": "cache in"}
SPEEDS = {
    "running_requests": "running",
    "per_output_token_s": "each token",
    "per_output_token_low_s": "from",
    "per_output_token_high_s": "to",
    "per_output_token_roofline_s": "floor",
    "first_token_s": "first token",
    "output_tokens_per_s": "all output",
}
PRICES = {
    "million_input_tokens_usd": "input",
    "million_cached_tokens_usd": "cached",
    "million_output_tokens_usd": "output",
    "output_to_input_ratio": "output to input",
}
SPLIT = {f"per_output_token_{part}_s": part for part in PARTS}


def subject(row: Any) -> str:
    return f"{row.model} on {'one' if row.tensor == 1 else f'{row.tensor:.0f} ×'} {row.hardware}"


def report(table: "pd.DataFrame", notes: list[str]) -> Report:
    first, predicted = table.iloc[0], table.dropna(subset="per_output_token_s")
    if predicted.empty:
        return Report(
            ["Nothing can be predicted without a variant's costs and a rate for the dtype.", *notes]
        )
    where, rate = subject(first), f"{human_usd(first.hourly_price_usd)} a device-hour"
    lead = predicted[predicted.context == predicted.context.quantile(0.5, interpolation="lower")]
    return Report(
        [
            f"{where}, with answers of {first.new_tokens:,} tokens, at {rate}. All is predicted.",
            *(
                summary.named(label, " ".join(findings(part)))
                for label, part in summary.series(lead, "concurrency")
            ),
            *notes,
        ],
        [
            summary.table_of("serving", f"Predicted speeds of {where}", table, FORMATS | SPEEDS),
            summary.table_of("prices", f"A million tokens of {where}, at {rate}", table, FORMATS | PRICES),
            summary.table_of(
                "split", f"Where an output token's time goes, in {where}", table, FORMATS | SPLIT
            ),
        ],
        [price_chart(predicted, f"{where}, at {rate}"), ratio_chart(predicted, where)],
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
        ratio = human("_ratio", row.output_to_input_ratio)
        yield (
            f"With {row.concurrency:,} at a time, each gets {speed:,.0f} tokens a second ({slowest:,.0f} to "
            f"{fastest:,.0f}) after {human_seconds(row.first_token_s)}. A million output tokens then cost "
            f"{human_usd(row.million_output_tokens_usd)}, which is {ratio} input."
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
        if index == 0:
            for count, place in zip(part.running_requests, zip(speed, price, strict=True), strict=True):
                ax.annotate(f"{count:,.0f}", place, xytext=(5, -7), textcoords="offset points", fontsize=8)
    ax.set_title(figures.literal(title), fontsize=10, loc="left")
    ax.set_xlabel("output tokens a second, for each user", fontsize=9)
    ax.set_ylabel("a million output tokens", fontsize=9)
    figures.format_axis(ax, "x", "")
    figures.format_axis(ax, "y", "_usd")
    figures.legend(figure, [label for label, _ in parts])
    caption = "More requests at a time, as numbered, are cheaper and slower. Pale lines are the ranges."
    return Chart("price", caption, figure)


def ratio_chart(table: "pd.DataFrame", title: str) -> Chart:
    figure, (ax,) = figures.panels(1)
    parts = summary.series(table, "context")
    ax.axhline(LIST_PRICE_RATIO, color=figures.INK, **figures.DASHED)
    figures.scaling(ax, parts, "context", title, "output_to_input_ratio")
    ax.set_xlabel("prompt (tokens)", fontsize=9)
    ax.set_ylabel("output's cost over input's", fontsize=9)
    figures.legend(figure, [label for label, _ in parts], promised=f"price lists, {LIST_PRICE_RATIO}×")
    caption = (
        "A prompt's tokens share each read of the weights. An answer's share it only with other requests, "
        "and each reads its whole cache. Lines meet where memory limits how many requests run."
    )
    return Chart("output_to_input", caption, figure)
