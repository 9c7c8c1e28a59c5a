"""The same meaning in different languages: its tokens, and what they cost."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import axes
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request, Settings
from tokattn.theory import costs
from tokattn.theory.config import ModelConfig
from tokattn.tokens import languages
from tokattn.tokens.corpus import CREDITS, corpus_files
from tokattn.tokens.text import digest
from tokattn.tokens.tokenizer import built_in, local_file
from tokattn.units import human

if TYPE_CHECKING:
    import pandas as pd

NAMES = {"language": "language", "tokenizer": "tokenizer", "tokens": "tokens"}
COUNTS = {
    "tokens_per_word": "a word",
    "tokens_per_character": "a character",
    "english_ratio": "to English",
    "gain_ratio": "gain",
    "gain_over": "over",
}
COSTS = {"input_usd": "as input", "kv_predicted_bytes": "KV cache", "attention_flops": "attention"}


@dataclass
class TokenizersSettings(Settings):
    corpus: str
    tokenizers: Any
    english: str | None
    input_per_million_usd: float
    model: dict[str, Any]
    dtype: str


def public_labels(settings: Row) -> tuple[str, ...]:
    """A user's own languages and tokenizers are named by their files."""
    language = ("language",) if settings["corpus"] in CREDITS else ()
    return language + (("tokenizer", "gain_over") if set(settings["tokenizers"]) <= set(built_in()) else ())


def points(request: Request, device: Device) -> Plan:
    settings = request.settings
    named = settings.tokenizers
    names = languages.checked_names([named] if isinstance(named, str) else named)
    if not 0 <= settings.input_per_million_usd < math.inf:
        raise UserError(f"input_per_million_usd={settings.input_per_million_usd} must be 0 or more")
    files = corpus_files(settings.corpus)
    english = languages.english_of(files, settings.english)
    config = axes.base_model(settings.model).changed(dtype=settings.dtype).config
    local = {name: local_file(name) for name in names}
    resolved = {
        "tokenizers": names,
        "english": english,
        "model": {"name": config.name, "shape": repr(config)},
        "corpus_sha256": {language: digest(path) for language, path in files.items()},
        "tokenizer_sha256": {name: digest(path) for name, path in local.items() if path and path.is_file()},
    }
    # Ratios need the other rows' counts, so a run is one point, which is counted whole or not at all.
    parts = [{"language": language, "tokenizer": name} for name in names for language in files]
    point = Point(
        axes={}, inputs=(files, names, english, config, settings.input_per_million_usd), parts=parts
    )
    return Plan([point], resolved, public_columns=public_labels(vars(settings) | resolved))


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    files, names, english, config, price = point.inputs
    rows = list(languages.count_rows(files, names, english))
    uncounted = {} if any(row["status"] == "ok" for row in rows) else {"status": "error"}
    for row in rows:
        yield row | (prompt_costs(config, row["tokens"], price) if row["status"] == "ok" else uncounted)


def prompt_costs(config: ModelConfig, tokens: int, per_million_usd: float) -> Row:
    """Of one language's whole text, as one prompt."""
    flops, limit = costs.forward_flops(config, 0, tokens), config.max_context
    return {
        "input_usd": tokens * per_million_usd / 1e6,
        "kv_predicted_bytes": costs.kv_bytes(config, tokens),
        "attention_flops": flops.attention if flops else None,
        "past_model_limit": bool(limit and tokens > limit),
    }


def derived(table: "pd.DataFrame") -> "pd.DataFrame":
    """A resume may have counted a tokenizer that was missing when the next one's gain was stored."""
    rows = list(languages.with_gains(table.to_dict("records")))
    gains = {name: [row[name] for row in rows] for name in ("gain_ratio", "gain_over")}
    return table.assign(**gains).astype({"gain_ratio": float})


def report(table: "pd.DataFrame", description: Row) -> Report:
    settings, counted = description["settings"], table[table.status == "ok"]
    if counted.empty:
        return Report(["Nothing was counted: no tokenizer could be loaded."])
    order = {language: place for place, language in enumerate(counted.language.unique())}
    by_language = counted.sort_values("language", key=lambda names: names.map(order), kind="stable")
    prompt = (
        f"Each language's text as one prompt, at ${settings['input_per_million_usd']:g} a million "
        f"tokens, on {settings['model']['name']} in {settings['dtype']} (by formula)"
    )
    return Report(
        [*extremes(counted, settings["english"]), *caveats(counted, settings)],
        tables=[
            Table("tokens", "Tokens for the same content", by_language, NAMES | COUNTS),
            Table("costs", prompt, by_language, NAMES | COSTS),
        ],
        charts=[chart(counted, settings)],
    )


def extremes(counted: "pd.DataFrame", english: str | None) -> Iterator[str]:
    for name, part in counted.groupby("tokenizer", sort=False):
        others = part[part.language != english].dropna(subset="english_ratio")
        if len(others):
            most, base = others.loc[others.tokens.idxmax()], part[part.language == english].iloc[0]
            kv, flops = (most[column] / base[column] for column in ("kv_predicted_bytes", "attention_flops"))
            times = [human("_ratio", ratio) for ratio in (most.english_ratio, kv, flops)]
            yield (
                f"Under {name} the dearest language is {most.language}: {times[0]} English's tokens "
                f"and bill, {times[1]} its KV cache and {times[2]} its attention FLOPs."
            )
        if len(gains := part.dropna(subset="gain_ratio").sort_values("gain_ratio")):
            low, high = gains.iloc[0], gains.iloc[-1]
            yield (
                f"{low.gain_over} takes from {low.gain_ratio:.2f}× ({low.language}) "
                f"to {high.gain_ratio:.2f}× ({high.language}) as many tokens as {name}."
            )


def caveats(counted: "pd.DataFrame", settings: Row) -> Iterator[str]:
    if settings["english"] is None:
        yield "There is no en.txt, so no ratio to English: name its file with english=LANGUAGE."
    if len(unspaced := counted[counted.words.isna()].language.unique()):
        yield f"Tokens a word is left empty for {', '.join(unspaced)}: spaces do not mark words there."
    for name, part in counted[counted.round_trip_share < 1].groupby("tokenizer", sort=False):
        yield (
            f"{name} does not give back the exact text of {', '.join(part.language)}: it normalises it, "
            "or drops what it does not know, so its counts may stand for less text."
        )
    if beyond := int(counted.past_model_limit.sum()):
        yield f"{beyond} of {len(counted)} texts are longer than the context that the model was made for."
    if settings["corpus"] in CREDITS:
        yield CREDITS[settings["corpus"]]


def chart(counted: "pd.DataFrame", settings: Row) -> Chart:
    column, title = (
        ("english_ratio", "Tokens, against English") if settings["english"] else ("tokens", "Tokens")
    )
    names = list(counted.tokenizer.unique())
    values = counted.pivot(index="language", columns="tokenizer", values=column).sort_values(names[-1])
    figure, (ax,) = figures.panels(1)
    figure.set_size_inches(7, min(1.3 + len(values) * (0.1 + 0.13 * len(names)), 60))
    height = 0.84 / len(names)
    for index, name in enumerate(names):
        places = [place - 0.42 + (index + 0.5) * height for place in range(len(values))]
        bars = ax.barh(places, values[name], height, color=figures.style(index)["color"])
        ax.bar_label(bars, [human(column, value) for value in values[name]], padding=2, fontsize=7)
    ax.set_yticks(range(len(values)), map(figures.literal, values.index))
    ax.set_ylim(len(values) - 0.5, -0.5)
    ax.grid(False, axis="y")
    ax.set_axisbelow(True)
    ax.set_title(
        title + " (model-written sample)" * (settings["corpus"] == "sample"), fontsize=10, loc="left"
    )
    figures.format_axis(ax, "x", column, log=False)
    figures.legend(figure, names)
    private = not {"language", "tokenizer"} <= set(public_labels(settings))
    return Chart("languages", "The same content in each language, under each tokenizer.", figure, private)


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    derived=derived,
    report=report,
    settings=TokenizersSettings,
    keys=("language", "tokenizer"),
    columns=("tokens", "lines", "words", "characters", *COUNTS, "round_trip_share", *COSTS),
    public_settings=("input_per_million_usd", "dtype"),
)
