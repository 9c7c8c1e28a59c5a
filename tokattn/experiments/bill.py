"""What a log of API requests costs, why the prompt cache missed, and what else it could have cost."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any

from tokattn import configs
from tokattn.devices.device import Device
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.prompt_cache.billing import example
from tokattn.prompt_cache.billing.bill import DEFAULT_TOKENIZER, WHAT_IFS
from tokattn.prompt_cache.billing.blocks import RULE_OF_THUMB
from tokattn.prompt_cache.billing.ledger import Ledger
from tokattn.prompt_cache.billing.models import PROVIDERS
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request, Settings
from tokattn.tokens import text
from tokattn.tokens.tokenizer import local_file
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

SHOWN_REQUESTS, MOST_BARS = 200, 100
TOKENS = {"cache_read_tokens": "cache read", "cache_write_tokens": "cache write", "input_tokens": "uncached"}
REQUESTS = {"line": "line", **TOKENS, "output_tokens": "output", "cost_usd": "cost", "miss": "miss"}
PRICES = {
    "model": "model",
    "input_usd": "input",
    "cache_read_usd": "cache read",
    "cache_write_usd": "cache write",
    "cache_write_1h_usd": "1-hour write",
    "output_usd": "output",
    "min_tokens": "shortest cached",
    "pay_off_calls": "calls to repay a write",
    "pay_off_1h_calls": "a 1-hour one",
}


@dataclass
class BillSettings(Settings):
    trace: str | None
    tokenizer: str | None
    token_inflation: float
    other_model: str | None
    timezone: str | None
    prices: dict[str, Any]
    min_tokens: dict[str, Any]


def points(request: Request, device: Device) -> Plan:
    settings = request.settings
    tokenizer = settings.tokenizer or (RULE_OF_THUMB if settings.trace is None else DEFAULT_TOKENIZER)
    names = ("token_inflation", "other_model", "prices", "min_tokens", "timezone")
    source = example.conversation() if settings.trace is None else settings.trace
    ledger = Ledger(source, tokenizer, **{name: getattr(settings, name) for name in names})
    vocabulary = local_file(tokenizer)
    resolved = {
        "trace_digest": ledger.digest,
        "tokenizer": tokenizer,
        "tokenizer_digest": vocabulary and text.digest(vocabulary),
        "genai_prices": metadata.version("genai-prices"),
        "price_list": ledger.price_list(),
        "rules": {provider: configs.read("provider", provider) for provider in PROVIDERS},
    }
    # One point, since each row depends on what the earlier ones cached.
    return Plan([Point(axes={}, inputs=ledger.rows(), parts=())], resolved)


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    return point.inputs


def report(table: "pd.DataFrame", description: Row) -> Report:
    import pandas as pd

    if table.empty:
        return Report()
    settings = description["settings"]
    labels = {column: label for column, label in WHAT_IFS.items() if column in table}
    if settings["other_model"]:
        labels["other_model_usd"] = f"on {settings['other_model']}"
    if table.estimated.all():  # the bill is itself the replay
        del labels["replayed_usd"]
        labels["cost_usd"] = "as sent"
    totals = table[list(labels)].sum()
    what_ifs = pd.DataFrame({"case": labels.values(), "total_usd": totals.to_numpy()})
    what_ifs["total_share"] = what_ifs.total_usd / totals.no_cache_usd
    # Inflation scales the what-ifs but not a log, so the two can then not be compared.
    comparable = settings["token_inflation"] == 1 or bool(table.estimated.all())
    if not comparable:
        what_ifs.loc[0, "total_share"] = None
    shown = f"The first {SHOWN_REQUESTS} requests" if len(table) > SHOWN_REQUESTS else "Requests"
    return Report(
        findings=[*findings(table, labels, comparable), *caveats(table, settings)],
        tables=[
            misses_table(table),
            Table(
                "what_ifs",
                "The same trace in other ways",
                what_ifs,
                {"case": "case", "total_usd": "total", "total_share": "of no caching"},
            ),
            Table("prices", "Dollars a million tokens", pd.DataFrame(settings["price_list"]), PRICES),
            Table(
                "requests",
                f"{shown}, in order of time",
                table.head(SHOWN_REQUESTS),
                REQUESTS | {"miss_detail": "why", "uncounted": "not counted"},
            ),
        ],
        charts=[cost_chart(table, labels), tokens_chart(table)],
    )


def findings(table: "pd.DataFrame", labels: dict[str, str], comparable: bool) -> Iterator[str]:
    def total(column: str) -> str:
        return human(column, table[column].sum())

    estimate = "an estimated " if table.estimated.any() else ""
    read_share = table.cache_read_tokens.sum() / max(table[list(TOKENS)].sum().sum(), 1)
    against = f", against {total('no_cache_usd')} with no caching" if comparable else ""
    yield (
        f"The trace costs {estimate}{total('cost_usd')}{against}. "
        f"{human('_share', read_share)} of its prompt tokens were read from the cache."
    )
    if len(missed := misses_table(table).frame.query("cause not in ('no miss', 'first')")):
        worst = missed.iloc[0]
        yield (
            f"The costliest cause is “{worst.cause}”: {worst.requests:,} of {len(table):,} requests, "
            f"which cost {human('_usd', worst.cost_usd)} in all. The first is {worst.example}."
        )
    changes = ["no_cache_usd", "ttl_5m_usd", "ttl_1h_usd", "better_breakpoints_usd"]
    best = table[changes].sum().idxmin()
    if table[best].sum() < 0.995 * table.replayed_usd.sum():
        yield f"On the same model the cheapest change is: {labels[best]}, at {total(best)}."


def caveats(table: "pd.DataFrame", settings: Row) -> Iterator[str]:
    estimated, inflation = int(table.estimated.sum()), settings["token_inflation"]
    if settings["trace"] is None:
        yield "This is a generated conversation of filler text. To price your own, add trace=FILE.jsonl."
    if estimated:
        yield (
            f"Estimated, with no logged input: {estimated:,} of {len(table):,} requests. Their tokens are "
            f"counted with {settings['tokenizer']}, without the provider's framing of messages and tools."
        )
    if estimated < len(table):
        yield (
            f"Billed as logged: {len(table) - estimated:,} of {len(table):,} requests. The what-ifs are "
            f"replays: compare them with the replay as sent, {human('_usd', table.replayed_usd.sum())}."
        )
    if inflation != 1:
        yield f"Estimates and replays, not logged usage, have {inflation:g}× the tokens at the same rates."
    left_out = Counter(name for names in table.uncounted.dropna() for name in names.split(", "))
    if left_out:
        listed = "; ".join(f"{name} in {count:,}" for name, count in left_out.most_common())
        yield f"Not counted, and so missing from every total: {listed} of {len(table):,} requests."


def misses_table(table: "pd.DataFrame") -> Table:
    # Which message changed varies as a conversation grows; which section did is what one can mend.
    section = table.changed_block.astype("string").str.extract(r"^(\w+)", expand=False)
    cause = table.miss.astype("string").fillna("no miss") + (": " + section).fillna("")
    sums = table.groupby(cause.rename("cause"))[[*TOKENS, "cost_usd"]].sum()
    first = table[~cause.duplicated() & table.miss.notna()]
    examples = {cause[row.Index]: f"line {row.line}: {row.miss_detail}" for row in first.itertuples()}
    frame = sums.assign(requests=cause.value_counts(), example=sums.index.map(examples))
    frame = frame.sort_values("cost_usd", ascending=False).reset_index()
    headers = {"cause": "cause", "requests": "requests", **TOKENS, "cost_usd": "cost", "example": "the first"}
    return Table("misses", "Requests by why they missed", frame, headers)


def cost_chart(table: "pd.DataFrame", labels: dict[str, str]) -> Chart:
    figure, (growth, totals) = figures.panels(2)
    for index, column in enumerate(labels):
        spent, colour = [0, *table[column].cumsum()], figures.style(index)["color"]
        growth.plot(spent, color=colour, linewidth=1.2 if index else 3)
        bar = totals.barh(figures.literal(labels[column]), spent[-1], color=colour)
        totals.bar_label(bar, [figures.literal(human(column, spent[-1]))], fontsize=8.5, padding=3)
    growth.set_title("Cost so far", fontsize=10, loc="left")
    growth.set_xlabel("requests", fontsize=9)
    growth.locator_params(axis="x", integer=True, nbins=5)
    figures.format_axis(growth, "y", "cost_usd", log=False)
    totals.set_title("Total", fontsize=10, loc="left")
    totals.set(xticks=[], xmargin=0.25)
    totals.invert_yaxis()
    totals.grid(False)
    return Chart("cost", "The same requests, as they were sent and under each what-if.", figure)


def tokens_chart(table: "pd.DataFrame") -> Chart:
    figure, (ax,) = figures.panels(1)
    each = -(-len(table) // MOST_BARS)
    means = table[list(TOKENS)].groupby(table.index // each * each + 1).mean()
    below = means.cumsum(axis=1) - means
    for index, (column, label) in enumerate(TOKENS.items()):
        colour = figures.style(index)["color"]
        ax.bar(means.index, means[column], 0.85 * each, below[column], color=colour, label=label)
    ax.set_title("Prompt tokens" + f", mean of {each:,} requests" * (each > 1), fontsize=10, loc="left")
    ax.set_xlabel("request", fontsize=9)
    ax.locator_params(axis="x", integer=True)
    ax.use_sticky_edges = False  # or the tallest bar touches the top
    ax.set_ylim(bottom=0)
    figures.format_axis(ax, "y", "input_tokens", log=False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return Chart("tokens", "Each request's prompt, by the price that its tokens paid.", figure)


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=report,
    settings=BillSettings,
    keys=("line",),
    public_settings=("token_inflation",),
    public_columns=("miss",),
)
