"""What the KV cache weighs, and what storing it in fewer bits does to a real model's logits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokattn.errors import UserError
from tokattn.experiments.runner import checkpoint, summary
from tokattn.experiments.runner.experiment import Request
from tokattn.experiments.runner.sweep import TIMED_ONLY, Sweep, SweepSettings
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.worker import Job
from tokattn.model.source import Source
from tokattn.report import figures
from tokattn.report.content import Chart, Report, Table
from tokattn.theory import costs
from tokattn.units import human, human_bytes, is_missing

if TYPE_CHECKING:
    import pandas as pd

SAMPLE_SHAPE = (2, 192)
SIZES = {
    "kv_predicted_bytes": "formula",
    "kv_measured_bytes": "measured",
    "kv_to_weights_ratio": "to the weights",
}
ERRORS = {
    "cache_dtype": "cache dtype",
    "checkpoint_max_error_logits": "largest logit error",
    "checkpoint_mean_error_logits": "mean logit error",
    "checkpoint_kl_nats": "KL divergence (nats)",
    "checkpoint_same_top_share": "same top token",
}


@dataclass
class KvCacheSettings(SweepSettings):
    checkpoint: str | None


@functools.lru_cache(maxsize=1)
def reference(source: Source, seed: int) -> tuple[Any, Any, Any]:
    """A float32 model, text that it wrote itself (so no tokenizer is needed), and its exact logits."""
    import numpy as np

    from tokattn.model.generation import generate
    from tokattn.model.loading import materialise

    model, (rows, length) = materialise(source), SAMPLE_SHAPE
    first = np.random.default_rng(seed).integers(source.config.vocab_size, size=(rows, 1))
    tokens = generate(
        model, first, min(length, source.config.position_limit or length), temperature=0.8, seed=seed
    )
    return model, tokens, model(tokens)


@functools.cache
def logit_error(source: Source, cache_dtype: str, seed: int) -> Row:
    import jax

    from tokattn.attention.positions import Span
    from tokattn.model.loading import reconfigured

    source = source.changed(dtype="float32")

    @jax.jit
    def through_cache(model: Any, tokens: Any) -> Any:
        return model.logits(
            model.hidden(tokens, Span.whole(*tokens.shape), model.init_cache(*tokens.shape))[0]
        )

    with jax.default_matmul_precision("highest"):
        model, tokens, exact = reference(source, seed)
        logits = through_cache(reconfigured(model, source.changed(cache_dtype=cache_dtype).config), tokens)
    error, truth = abs(logits - exact), jax.nn.log_softmax(exact)
    divergence = (jax.numpy.exp(truth) * (truth - jax.nn.log_softmax(logits))).sum(-1).mean()
    return {
        "checkpoint": source.config.name,
        "checkpoint_max_error_logits": float(error.max()),
        "checkpoint_mean_error_logits": float(error.mean()),
        "checkpoint_kl_nats": max(float(divergence), 0.0),
        "checkpoint_same_top_share": float((logits.argmax(-1) == exact.argmax(-1)).mean()),
    }


def measure(point: Point, conditions: Conditions, trained: Source | None) -> Iterator[Row]:
    import jax

    from tokattn.model.transformer import abstract_model

    config, batch = point.config, point.batch
    allocate = functools.partial(abstract_model(config).init_cache, batch, point.context)
    weights, cache = costs.weight_bytes(config), costs.kv_bytes(config, point.context, batch)
    yield {"params": costs.params(config), "weights_bytes": weights, "kv_predicted_bytes": cache}
    if weights and cache:
        lighter = costs.largest(lambda context: (costs.kv_bytes(config, context, batch) or 0) <= weights)
        outweighs = lighter + 1 if lighter < costs.MAX_CONTEXT else None
        yield {"kv_to_weights_ratio": cache / weights, "outweighs_weights_tokens": outweighs}
    if trained and point.axes["cache_dtype"] == config.stored_dtype:  # a variant may keep a dtype of its own
        yield logit_error(trained, config.stored_dtype, point.seed)
    conditions.require_room(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(allocate))))
    yield {"kv_measured_bytes": allocate().nbytes}


class KvCache(Sweep):
    Settings = KvCacheSettings
    columns = (*SIZES, "weights_bytes", "outweighs_weights_tokens", "checkpoint", *list(ERRORS)[1:])
    without = ("kernel", *TIMED_ONLY)

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        own = self.axes.base if self.axes.base.location else None
        if own and self.settings.checkpoint and "checkpoint" in request.overridden:
            raise UserError("checkpoint is for models with random weights, and this one has its own")
        wanted = own is None or self.settings.checkpoint is None
        self.trained, self.why_not = (
            checkpoint.fetch(self.settings.checkpoint, request) if wanted else (own, None)
        )

    def defaults(self, platform: str) -> dict[str, list[Any]]:
        defaults, base = super().defaults(platform), self.axes.base
        if base.location or self.axes.is_chosen("kv_heads") or self.axes.values["d_model"] != [None]:
            return defaults
        heads = base.config.heads
        groups = [count for count in range(2, heads) if heads % count == 0]
        grouped = [base.config.kv_heads] if base.config.kv_heads in groups else groups[len(groups) // 2 :][:1]
        return defaults | {"kv_heads": [heads, *grouped, 1]}

    def notes(self) -> Row:
        return {"no_checkpoint": self.why_not}

    def job(self, point: Point, conditions: Conditions) -> Job:
        return functools.partial(measure, point, conditions, self.trained)

    def close(self) -> None:
        super().close()
        reference.cache_clear()
        logit_error.cache_clear()  # the next run may find other weights in the same folder

    @classmethod
    def report(cls, table: "pd.DataFrame", description: Row) -> Report:
        longest = table[table.context == table.context.max()]
        headers = SIZES | {"outweighs_weights_tokens": "outweighs them from"}
        runnable = table[table.status != "unsupported"]
        shown = [summary.table_of("kv_cache", "KV cache at the longest context", longest, headers)]
        findings = [*summary.kv_agreement(table), *growth(runnable)]
        if len(errors := table.dropna(subset="checkpoint").drop_duplicates(["cache_dtype", "seed"])):
            shown.append(
                Table(
                    "logit_error", f"Against a float32 cache, on {errors.checkpoint.iloc[0]}", errors, ERRORS
                )
            )
            findings += [
                f"On {row.checkpoint}, a cache in {row.cache_dtype} moves logits by "
                f"{row.checkpoint_mean_error_logits:.2g} on average and keeps the top token at "
                f"{row.checkpoint_same_top_share:.1%} of positions."
                for row in errors[errors.cache_dtype != "float32"].itertuples()
            ]
        elif reason := description["notes"]["no_checkpoint"]:
            findings.append(f"The logit error was not measured: {reason}")
        exponents = summary.fits(summary.series(table, "context"), ["kv_measured_bytes"])
        return Report(findings, shown, [chart(runnable)] if len(runnable) else [], exponents)


def growth(table: "pd.DataFrame") -> Iterator[str]:
    """The heaviest and the lightest cache, at the smallest batch."""
    known = table[table.batch == table.batch.min()].dropna(subset="kv_predicted_bytes")
    parts = summary.series(known, "context") if len(known) else []
    parts = sorted(parts, key=lambda labelled: -labelled[1].kv_predicted_bytes.max())
    for label, part in parts[:1] + parts[1:][-1:]:
        row, law = part.sort_values("context").iloc[-1], summary.fit(part, "kv_predicted_bytes")
        text = f"at batch {row.batch} and {row.context:,} tokens the cache is "
        text += human_bytes(row.kv_predicted_bytes)
        text += f", grows as {law}," if law else ""
        length = human("", row.outweighs_weights_tokens)
        if is_missing(row.weights_bytes):
            yield summary.named(label, text.rstrip(",") + ".")
            continue
        text += (
            f" and outweighs the weights from {length} tokens."
            if length
            else " and never outweighs the weights."
        )
        yield summary.named(label, text)


def chart(table: "pd.DataFrame") -> Chart:
    """A panel for each cache dtype, against context above and against batch below."""
    dtypes = list(table.cache_dtype.unique())
    cuts = {"context": table[table.batch == table.batch.min()]}
    if table.batch.nunique() > 1:
        cuts["batch"] = table[table.context == table.context.max()]
    figure, axes = figures.panels(len(dtypes) * len(cuts), len(dtypes))
    for row, (x, cut) in enumerate(cuts.items()):
        shelf = axes[row * len(dtypes) :][: len(dtypes)]
        for ax in shelf[1:]:
            ax.sharey(shelf[0])
        for ax, dtype in zip(shelf, dtypes, strict=True):
            parts = summary.series(cut[cut.cache_dtype == dtype], x)
            fixed = f"batch {cut.batch.min()}" if x == "context" else f"{cut.context.max():,} tokens"
            figures.scaling(
                ax, parts, x, f"{dtype}, {fixed}", "kv_measured_bytes", predicted="kv_predicted_bytes"
            )
    figures.legend(figure, [label for label, _ in parts], predicted="formula", measured="measured")
    return Chart("kv_cache", "KV-cache bytes. One KV head is multi-query attention.", figure)
