"""From text to a model's input, and what positions let attention see."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tokattn.devices.device import Device
from tokattn.embeddings import order, vectors, views
from tokattn.errors import UserError, require_choice, require_seed
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import axes
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request, Settings
from tokattn.theory.config import POSITIONS
from tokattn.tokens import given
from tokattn.tokens.text import digest, read_text
from tokattn.tokens.tokenizer import GPT2, local_file

if TYPE_CHECKING:
    import pandas as pd

TOKENS = {"token_index": "position", "token": "token", "token_hex": "bytes", "token_id": "ID"}
COMPARED = {"rope": "RoPE", "sinusoidal": "Sinusoidal"}
UNCHANGED = 1e-5  # of an output's length: less is float32's rounding
ROUNDING = 1e-3  # of the scores' size: float32 angles are this exact at position 1,000


@dataclass
class EmbeddingSettings(Settings):
    text: str | None
    text_file: str | None
    model: dict[str, Any]
    tokenizer: str | None
    position: str | None
    seed: int


def read(settings: EmbeddingSettings) -> str:
    if settings.text_file is None:
        return given.typed(given.EXAMPLE if settings.text is None else settings.text)
    if settings.text is not None:
        raise UserError("text and text_file both give the text: give one of them")
    return given.checked(read_text(settings.text_file, vectors.MAX_CHARACTERS).rstrip())


def points(request: Request, device: Device) -> Plan:
    settings, text = request.settings, read(request.settings)
    require_seed(settings.seed)
    if settings.position is not None:
        require_choice("position", settings.position, POSITIONS)
    source = axes.base_model({"source": GPT2} if settings.model == {"source": None} else settings.model)
    if source.location and request.set_by_user("seed"):
        raise UserError("seed has no effect on trained weights: leave it out")
    tokenizer = vectors.tokenizer_for(source, settings.tokenizer)
    ids, config, vocabulary = vectors.token_ids(tokenizer, text), source.config, local_file(tokenizer.name)
    resolved = {
        "text_read": text,
        "model": {"name": config.name, "position": config.position, "shape": repr(config)},
        "position": settings.position or config.position,
        "tokenizer": tokenizer.name,
        "tokenizer_sha256": vocabulary and digest(vocabulary),
        "weights": axes.file_facts(source),
    }
    native = vectors.first_layer(source, settings.seed)
    model = vectors.with_position(native, settings.position)

    def scores() -> Row:
        return {name: order.scores_by_distance(native, name, ids[-1], ids[0]).tolist() for name in COMPARED}

    point = Point(axes={}, inputs=(native, model, vectors.embed(model, tokenizer, text)), parts=())
    return Plan([point], resolved, notes=scores)


def measure(point: Point, bench: Bench) -> list[Row]:
    native, model, embedded = point.inputs
    bare = vectors.with_position(native, "none")
    cases = {"no positions and no mask": (bare, False), "no positions but a causal mask": (bare, True)}
    if embedded.position != "none":
        cases[f"{embedded.position} positions and no mask"] = (model, False)
    changes = {case: order.order_change(one, embedded.ids, causal) for case, (one, causal) in cases.items()}
    rows = embedded.rows()
    # These numbers come from the text, so they are nested: W&B is sent only a row's plain numbers.
    for index, row in enumerate(rows):
        row["order_change"] = {case: float(change[index]) for case, change in changes.items()}
    return rows


def report(table: "pd.DataFrame", description: Row) -> Report:
    if table.empty:
        return Report()
    settings = description["settings"]
    model, position = settings["model"], settings["position"]
    scores = {scheme: np.array(description["notes"][scheme]) for scheme in COMPARED}
    findings = [
        f"{len(settings['text_read']):,} characters become {len(table):,} tokens "
        f"of {settings['tokenizer']}; "
        f"each ID picks a row of {len(table.embedding[0]):,} numbers from {model['name']}'s "
        f"{'trained' if settings['weights'] else 'random'} embedding.",
        *given.remarks(settings["text"]),
        views.scheme_note(position, model["position"]),
        *order_findings(table),
        distance_finding(scores),
    ]
    return Report(
        findings,
        tables=[Table("tokens", "Tokens; results.jsonl has their vectors", table, TOKENS)],
        charts=[vector_chart(table), order_chart(table), distance_chart(scores)],
        extra_html=views.tokens("Click a token", table.to_dict("records"), views.KEY),
    )


def order_findings(table: "pd.DataFrame") -> Iterator[str]:
    if table.token_id.nunique() == 1:
        yield "The text has only one order: use two different tokens to see what attention can tell of it."
        return
    for index, case in enumerate(table.order_change[0]):
        change = max(row[case] for row in table.order_change)
        verdict = "cannot tell" if change < UNCHANGED else "can tell"
        what = "putting the first token last moves a token's output from the first layer's heads by"
        yield (
            f"With {case}, attention {verdict} two orders apart: "
            f"{'it moves by' if index else what} at most {change:.2g} of its length."
        )


def distance_finding(scores: dict[str, np.ndarray]) -> str:
    moved = {scheme: np.ptp(values, axis=0).max() / abs(values).max() for scheme, values in scores.items()}
    verdict = ", so it depends only on their distance" if moved["rope"] < ROUNDING else ""
    return (
        f"With RoPE on these weights, moving two tokens together by up to {order.STARTS[-1]:,} positions "
        f"changes their score by {moved['rope']:.0e} of its largest size{verdict}. "
        f"With sinusoidal positions it changes by {moved['sinusoidal']:.2g}."
    )


def vector_chart(table: "pd.DataFrame") -> Chart:
    from matplotlib.ticker import MaxNLocator

    names = [name for name in views.VECTORS if name in table and name != "angles"]
    figure, axes = figures.panels(len(names), columns=2 if len(names) == 4 else 3)
    for ax, name in zip(axes, names, strict=True):
        values = np.array(table[name].tolist())
        limit = views.colour_limit(values)
        image = ax.imshow(
            values, views.COLOUR_MAP, aspect="auto", interpolation="none", vmin=-limit, vmax=limit
        )
        figure.colorbar(image, extend="both").ax.tick_params(labelsize=8)
        ax.set_title(views.VECTORS[name].capitalize(), fontsize=10, loc="left")
        ax.set_xlabel("entry", fontsize=9)
        ax.set_ylabel("position", fontsize=9)
        ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        ax.grid(False)
    return Chart("vectors", "The vectors of each token, a row each.", figure, private=True)


def order_chart(table: "pd.DataFrame") -> Chart:
    figure, (ax,) = figures.panels(1)
    for index, case in enumerate(cases := list(table.order_change[0])):
        ax.plot([change[case] for change in table.order_change], **figures.style(index), **figures.DOT)
    ax.set_title("Change in each token's output, as a share of its length", fontsize=10, loc="left")
    ax.set_xlabel("position", fontsize=9)
    ax.locator_params(axis="x", integer=True)
    figures.format_axis(ax, "y", "_share", log=False)
    figures.legend(figure, cases)
    return Chart("order", "The first layer's heads, when the first token is put last.", figure, private=True)


def distance_chart(scores: dict[str, np.ndarray]) -> Chart:
    figure, axes = figures.panels(len(scores))
    for ax, (scheme, values) in zip(axes, scores.items(), strict=True):
        for index, curve in enumerate(values):  # ever smaller marks, so that equal curves all show
            ax.plot(curve, **figures.style(index), markersize=8 - 2 * index, linewidth=0.8)
        ax.set_title(f"{COMPARED[scheme]}: score", fontsize=10, loc="left")
        ax.set_xlabel("distance from key to query", fontsize=9)
    figures.legend(figure, [f"key at {start:,}" for start in order.STARTS])
    caption = (
        "The last token's query against the first token's key, in the first head, placed at four starts."
    )
    return Chart("distance", caption, figure, private=True)


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=report,
    settings=EmbeddingSettings,
    keys=("token_index",),
    columns=tuple(TOKENS),
    public_settings=("position", "seed"),
)
