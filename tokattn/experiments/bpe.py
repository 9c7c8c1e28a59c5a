"""Byte-pair encoding on a text file, merge by merge."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokattn.devices.device import Device
from tokattn.embeddings import views
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.point import Point
from tokattn.measure.quantities import Row
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table
from tokattn.report.outputs import Outputs
from tokattn.runner import record
from tokattn.runner.experiment import Experiment, Plan
from tokattn.runner.request import Request, Settings
from tokattn.tokens import bpe, given
from tokattn.tokens.text import SAMPLES, digest, read_blocks
from tokattn.tokens.tokenizer import FILE, shown

if TYPE_CHECKING:
    import pandas as pd

MAX_SENTENCE_CHARACTERS = 500
DEFAULT_SENTENCE_CHARACTERS = 80
FIRST_MERGES = 30
MERGES = {"merge": "merge", "left": "left", "right": "right", "token": "new token", "count": "count"}
COMPRESSION = {"vocab_size": "vocabulary", "tokens": "tokens", "bytes_per_token": "bytes a token"}


@dataclass
class BpeSettings(Settings):
    text_file: str | None
    vocab_size: int
    unit: str
    text: str | None


def points(request: Request, device: Device) -> Plan:
    settings = request.settings
    bpe.require_settings(settings.vocab_size, settings.unit)
    path = SAMPLES / "story.txt" if settings.text_file is None else settings.text_file
    bpe.require_file(path)
    opening = next(read_blocks(path)).lstrip().partition("\n")[0][:DEFAULT_SENTENCE_CHARACTERS]
    sentence = opening if settings.text is None else given.typed(settings.text)
    if len(sentence) > MAX_SENTENCE_CHARACTERS:
        raise UserError(
            f"text is the sentence to follow, of at most {MAX_SENTENCE_CHARACTERS} characters: "
            "give the text to train on as text_file"
        )
    record.require_absent(request.folder, FILE)
    # Trained here, since only that shows whether the vocabulary can hold the text's characters.
    point = Point(
        axes={}, inputs=(bpe.train_bpe(path, settings.vocab_size, settings.unit), sentence), parts=()
    )
    return Plan([point], {"text_file_sha256": digest(path)})


def measure(point: Point, bench: Bench) -> Iterator[Row]:
    trained, sentence = point.inputs
    with Outputs(bench.folder).writing(FILE) as path:
        trained.save(path)
    samples = trained.regroupings(sentence)

    def state(step: int, tokens: int) -> Row:
        return {
            "merge": step,
            "vocab_size": trained.alphabet_size + step,
            "tokens": tokens,
            "bytes_per_token": trained.text_bytes / tokens,
            "sample": list(map(shown, samples[step])) if step in samples else None,
        }

    yield state(0, trained.text_units)
    for step, merge in enumerate(trained.merges, 1):
        pair = {"left": merge.left, "right": merge.right, "token": merge.left + merge.right}
        yield state(step, merge.tokens) | {key: shown(pair[key]) for key in pair} | {"count": merge.count}


def report(table: "pd.DataFrame", description: Row) -> Report:
    if table.empty:
        return Report()
    settings, first, last = description["settings"], table.iloc[0], table.iloc[-1]
    trained_on = "the built-in, model-written story" if settings["text_file"] is None else "the file"
    findings = [
        f"{last['merge']:,} merges take {trained_on} from {first.tokens:,} {settings['unit']} to "
        f"{last.tokens:,} tokens, of {last.bytes_per_token:.2f} bytes each. "
        "Text that it was not trained on will usually compress less.",
        f"The vocabulary of {last.vocab_size:,} is in {FILE}: use that file as any tokenizer.",
        *given.remarks(settings["text"]),
    ]
    if last.vocab_size < settings["vocab_size"]:
        findings.append(f"It stops short of {settings['vocab_size']:,}: the text has no pair left to merge.")
    doublings = table[[size & (size - 1) == 0 for size in table.vocab_size]].index
    milestones = table.loc[sorted({first.name, *doublings, last.name})]
    return Report(
        findings,
        tables=[
            Table("merges", "The first merges", table[1 : FIRST_MERGES + 1], MERGES),
            Table("compression", "Compression of the training text", milestones, COMPRESSION),
        ],
        charts=[compression_chart(table)],
        extra_html=views.regrouping(table.dropna(subset="sample").to_dict("records")),
    )


def compression_chart(table: "pd.DataFrame") -> Chart:
    figure, axes = figures.panels(2)
    curves = [
        ("vocab_size", "bytes_per_token", "vocabulary size", "Bytes a token"),
        ("merge", "count", "merge", "Count of the merged pair"),
    ]
    for ax, (x, y, label, title) in zip(axes, curves, strict=True):
        ax.plot(table[x], table[y].astype(float), color=figures.COLOURS[0])
        ax.set_title(title, fontsize=10, loc="left")
        ax.set_xlabel(label, fontsize=9)
        figures.format_axis(ax, "x", x, log=table[y].count() > 1)
        figures.format_axis(ax, "y", y, log=y == "count")
    return Chart("compression", "Each merge adds one token to the vocabulary, and shortens the text.", figure)


EXPERIMENT = Experiment(
    points=points,
    measure=measure,
    report=report,
    settings=BpeSettings,
    keys=("merge",),
    columns=(*MERGES, *COMPRESSION, "sample"),
    public_settings=("vocab_size", "unit"),
)
