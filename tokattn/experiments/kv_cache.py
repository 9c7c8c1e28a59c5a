"""What the KV cache weighs, and what storing it in fewer bits does to a real model's logits."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax

from tokattn.devices import memory
from tokattn.devices.device import Device
from tokattn.errors import UserError
from tokattn.measure.bench import Bench
from tokattn.measure.logit_error import logit_error
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Size
from tokattn.model.source import Source
from tokattn.model.transformer import Cache, abstract_model
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report, Table
from tokattn.runner import axes, checkpoint, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.theory import costs
from tokattn.units import human, human_bytes, is_missing

if TYPE_CHECKING:
    import pandas as pd

SIZES = {
    "kv_predicted_bytes": "formula",
    "kv_compiled_bytes": "compiled",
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
class KvCacheSettings(sweep.SweepSettings):
    checkpoint: str | None


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    if base.location and request.settings.checkpoint and request.set_by_user("checkpoint"):
        raise UserError("checkpoint is for models with random weights, and this one has its own")
    plan = sweep.plan(request, device, base, timed=False, kv_heads=kv_heads(request, base))
    if request.settings.target:
        return sweep.with_inputs(plan, None, notes=lambda: {"no_checkpoint": "a target runs nothing."})
    has_own = base.location and request.settings.checkpoint
    trained, why_not = (
        (base.downloaded(), None) if has_own else checkpoint.fetch(request.settings.checkpoint, request)
    )
    return sweep.with_inputs(plan, trained, notes=lambda: {"no_checkpoint": why_not})


def kv_heads(request: Request, base: Source) -> list[int | None]:
    """Multi-head, grouped and multi-query, where nothing else decides them."""
    if (
        base.location
        or any(own.kv_heads != base.config.kv_heads for _, own in base.config.mixers)
        or axes.is_set(request, "kv_heads")
        or axes.values_of(request, base)["d_model"] != [None]
    ):
        return [None]
    heads = base.config.heads
    groups = [count for count in range(2, heads) if heads % count == 0]
    grouped = [base.config.kv_heads] if base.config.kv_heads in groups else groups[len(groups) // 2 :][:1]
    return [heads, *grouped, 1]


def allocation(point: ModelPoint) -> Callable[[], Cache]:
    return functools.partial(abstract_model(point.config).init_cache, point.batch, point.context)


def formulas(point: ModelPoint) -> Iterator[Row]:
    config, batch = point.config, point.batch
    weights, cache = costs.weight_bytes(config), costs.kv_bytes(config, point.context, batch)
    yield {"params": costs.params(config), "weights_bytes": weights, "kv": Size("predicted", cache)}
    if weights and cache:
        lighter = costs.largest(lambda context: (costs.kv_bytes(config, context, batch) or 0) <= weights)
        outweighs = lighter + 1 if lighter < costs.MAX_CONTEXT else None
        yield {"kv_to_weights_ratio": cache / weights, "outweighs_weights_tokens": outweighs}


def compile_for_target(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    """It fits if the cache and the weights do."""
    program = Program(bench.device, allocation(point))
    yield from formulas(point)
    needed = program.peak_bytes + memory.whole_bytes(abstract_model(point.config))
    cache = memory.whole_bytes(program.outputs.layers)
    yield {"kv": Size("compiled", cache), "fits": needed <= bench.device.memory_bytes}


def measure(point: ModelPoint, bench: Bench) -> Iterator[Row]:
    allocate = allocation(point)
    yield from formulas(point)
    if trained := point.inputs:
        yield logit_error(trained, point, bench)
    bench.require_room(memory.whole_bytes(jax.eval_shape(allocate)))
    yield {"kv": Size("measured", allocate().nbytes)}


def report(table: "pd.DataFrame", description: Row) -> Report:
    longest = table[table.context == table.context.max()]
    headers = SIZES | {"outweighs_weights_tokens": "outweighs them from", "fits": "fits beside them"}
    runnable = table[table.status != "unsupported"]
    shown = [summary.table_of("kv_cache", "KV cache at the longest context", longest, headers)]
    findings = [*summary.kv_agreement(table), *growth(runnable)]
    errors = table.dropna(subset="checkpoint")
    if "digest" not in description:  # an earlier release measured it so, whatever the row's attention
        errors = errors.assign(attention="its own", window=None)
    if len(errors := errors.drop_duplicates(["attention", "window", "cache_dtype", "seed"])):
        masks = {"attention": "attention", "window": "window"} if (errors.attention != "full").any() else {}
        shown.append(
            Table(
                "logit_error",
                f"Against a float32 cache, on {errors.checkpoint.iloc[0]}",
                errors,
                masks | ERRORS,
            )
        )
        findings += [
            f"On {row.checkpoint} with {row.attention} attention, "
            f"a cache in {row.cache_dtype} moves logits by "
            f"{row.checkpoint_mean_error_logits:.2g} on average and keeps the top token at "
            f"{row.checkpoint_same_top_share:.1%} of positions."
            for row in errors[errors.cache_dtype != "float32"].itertuples()
        ]
    elif reason := description["notes"]["no_checkpoint"]:
        findings.append(f"The logit error was not measured: {reason}")
    if "checkpoint_left_out" in table:
        findings += [
            f"There is no logit error for {why}." for why in table.checkpoint_left_out.dropna().unique()
        ]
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
    table = table.fillna({"cache_dtype": "no cache"})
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
            columns = {"predicted": "kv_predicted_bytes", "compiled": "kv_compiled_bytes"}
            figures.scaling(ax, parts, x, f"{dtype}, {fixed}", "kv_measured_bytes", **columns, log=True)
    way = {"compiled": compiled.label(table)} if "target" in table else {"measured": "measured"}
    figures.legend(figure, [label for label, _ in parts], predicted="formula", **way)
    return Chart("kv_cache", "KV-cache bytes. One KV head is multi-query attention.", figure)


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=measure,
    report=report,
    compile_only=CompileOnly(compile_for_target, report),
    settings=KvCacheSettings,
    columns=(*SIZES, "weights_bytes", "outweighs_weights_tokens", "checkpoint", *list(ERRORS)[1:]),
    unused=("kernel", *sweep.TIMED_ONLY),
)
