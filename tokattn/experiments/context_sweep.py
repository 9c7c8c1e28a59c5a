"""Memory and time as the context grows: by formula, by the compiler and on the device."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokattn.devices.device import Device
from tokattn.measure import capacity, compile_only, fits
from tokattn.measure.inference import inference
from tokattn.measure.quantities import Row
from tokattn.report import compiled, figures, summary
from tokattn.report.content import Chart, Report
from tokattn.runner import axes, sweep
from tokattn.runner.experiment import CompileOnly, Plan
from tokattn.runner.request import Request
from tokattn.theory.config import ModelConfig
from tokattn.units import human_bytes, human_seconds, is_missing, roughly

if TYPE_CHECKING:
    import pandas as pd

MEMORY = {
    "attention_predicted_bytes": "attention formula",
    "attention_compiled_bytes": "attention compiled",
    "attention_measured_bytes": "attention measured",
    "peak_predicted_bytes": "peak formula",
    "peak_compiled_bytes": "peak compiled",
    "peak_measured_bytes": "peak measured",
}
TIME = {
    "kv_measured_bytes": "KV cache",
    "attention_s": "attention alone",
    "prefill_s": "prefill",
    "prefill_predicted_s": "predicted",
    "prefill_compute_share": "of peak compute",
    "decode_per_token_s": "decode a token",
    "decode_per_token_predicted_s": "predicted",
    "decode_bandwidth_share": "of peak bandwidth",
}
TRAINING = {
    "train_step_s": "time",
    "train_compiled_bytes": "peak compiled",
    "train_measured_bytes": "peak measured",
}
RATIOS = {"against": "against", "attention_against": "attention alone", "prefill_against": "prefill"}
KERNELS_TITLE = "Time against another kernel, with its error bars"
CPU_PREFILL_FLOPS = 1e11  # about a second on one core
FITTED = ("attention_compiled_bytes", "attention_measured_bytes", "kv_measured_bytes")
TIMINGS = ("attention", "prefill", "decode_per_token")


def contexts(config: ModelConfig, device: Device) -> list[int]:
    """A CPU gets four lengths, evenly spaced up to the longest that is quick."""
    if device.platform != "cpu":
        return sweep.default_contexts(config, device)
    longest = sweep.default_contexts(config, device, CPU_PREFILL_FLOPS)[-1]
    return sorted({max(longest * quarters // 4, 1) for quarters in (1, 2, 3, 4)})


def points(request: Request, device: Device) -> Plan:
    base = axes.base_model(request.settings.model)
    return sweep.plan(request, device, base, context=contexts(base.config, device))


def report(table: "pd.DataFrame", description: Row) -> Report:
    parts = summary.series(table, "context")
    exponents = summary.fits(parts, [*FITTED, *(f"{name}_s" for name in TIMINGS)])
    findings = [summary.named(label, text) for label, part in parts if (text := " ".join(scaling(part)))]
    kernels = kernel_ratios(table)
    return Report(
        findings=[
            *findings,
            *kernel_findings(kernels),
            *summary.kv_agreement(table),
            *summary.caveats(table),
        ],
        tables=[
            summary.table_of("memory", "Memory: one layer's attention, and the whole model", table, MEMORY),
            summary.table_of("time", "Cache and time", table, TIME),
            *(
                [summary.table_of("training", "One training step", table, TRAINING)]
                if "train_step_s" in table
                else []
            ),
            *summary.mesh_table(table),
            *(
                [summary.table_of("kernels", KERNELS_TITLE, kernels, {"kernel": "kernel"} | RATIOS)]
                if len(kernels)
                else []
            ),
            *summary.fits_table(exponents),
        ],
        charts=[memory_chart(parts), time_chart(parts)],
        fits=exponents,
    )


def kernel_ratios(table: "pd.DataFrame") -> "pd.DataFrame":
    """Each row against the one that differs only in having the last kernel listed."""
    import pandas as pd

    timed, rows = table.dropna(subset="prefill_s"), []
    for row in timed.to_dict("records"):
        base = summary.partners(timed, row, "kernel").iloc[-1].to_dict()
        if base["kernel"] != row["kernel"]:
            found = {name: summary.ratio(f"{name}_s", row, base) for name in ("attention", "prefill")}
            texts = {f"{name}_against": summary.ratio_text(one) for name, one in found.items() if one}
            rows.append(row | texts | {"against": base["kernel"]})
    return pd.DataFrame(rows, columns=[*table, *RATIOS])


def kernel_findings(kernels: "pd.DataFrame") -> Iterator[str]:
    for label, part in summary.series(kernels, "context", "kernel") if len(kernels) else ():
        known = part.dropna(subset="attention_against").sort_values("context")
        for row in known.groupby("kernel").tail(1).itertuples():
            text = f"{row.kernel} attention takes {row.attention_against} the time of {row.against}."
            yield summary.named(label, f"at {row.context:,} tokens {text}")


def scaling(part: "pd.DataFrame") -> Iterator[str]:
    """What one series shows."""
    if law := summary.fit(part, "attention_compiled_bytes"):
        measured = summary.fit(part, "attention_measured_bytes")
        yield f"attention's compiled memory grows {summary.growth(law)}" + (
            f" (measured: {measured})." if measured else "."
        )
    timed = part.dropna(subset="prefill_s").sort_values("context")
    if len(timed):
        last = timed.iloc[-1]
        yield (
            f"At {last.context:,} tokens prefill takes {human_seconds(last.prefill_s)} "
            f"and a decode step {human_seconds(last.decode_per_token_s)}."
        )
        crossing = fits.crossover(timed.context.tolist(), timed.prefill_s.tolist())
        if crossing and timed.context.min() <= crossing <= last.context:
            yield f"Prefill's n² term overtakes its linear term near {roughly(crossing)} tokens."
    first, longest = part.iloc[0], part.longest_context_tokens.max()
    if first.status != "unsupported" and not is_missing(longest):
        longest = max(longest, timed.context.max() if len(timed) else 0)  # the search may stop 4% short
        free = human_bytes(first.device_memory_bytes)
        source = "the compiler" if "threads" in part else "formula"  # in a folder from an earlier release
        fits_at_all = f"the longest context that fits in {free} is {longest:,.0f} tokens"
        yield f"By {source}, {fits_at_all if longest else f'the model does not fit in {free}'}."


def memory_chart(parts: figures.Series) -> Chart:
    figure, axes = figures.panels(3)
    for ax, (name, title) in zip(axes, compiled.PANELS.items(), strict=True):
        columns = {"predicted": f"{name}_predicted_bytes", "compiled": f"{name}_compiled_bytes"}
        figures.scaling(ax, parts, "context", title, f"{name}_measured_bytes", **columns, log=True)
    figures.legend(
        figure, [label for label, _ in parts], predicted="formula", compiled="compiled", measured="measured"
    )
    return Chart("memory", "Memory against context. A rise too small to measure has no dot.", figure)


def time_chart(parts: figures.Series) -> Chart:
    figure, axes = figures.panels(3)
    for ax, name, title in zip(
        axes, TIMINGS, ["Attention, one layer", "Prefill", "Decode, one token"], strict=True
    ):
        figures.scaling(
            ax,
            parts,
            "context",
            title,
            f"{name}_s",
            predicted=f"{name}_roofline_s",
            dashed=f"{name}_predicted_s",
        )
    marks = {"promised": "predicted"} if any("prefill_predicted_s" in part for _, part in parts) else {}
    figures.legend(figure, [label for label, _ in parts], predicted="roofline", measured="measured", **marks)
    return Chart("time", "Median times. Bars show where another run's median should fall.", figure)


EXPERIMENT = sweep.Sweep(
    points=points,
    measure=inference,
    extra=capacity.measure,
    report=report,
    compile_only=CompileOnly(compile_only.whole_model, lambda table, description: compiled.report(table)),
    settings=sweep.HostsSettings,
    columns=(
        "params",
        "scores_predicted_bytes",
        "kv_predicted_bytes",
        *MEMORY,
        "peak_method",
        *(column for column in TIME if "_predicted_" not in column),
        "longest_context_tokens",
    ),
)
