"""The order in which a point goes through its stages."""

from collections.abc import Generator
from pathlib import Path

import jax

from tokattn.devices import memory
from tokattn.errors import Unsupported
from tokattn.measure import ceilings, predictions, utilisation
from tokattn.measure.bench import Bench
from tokattn.measure.model_point import ModelPoint
from tokattn.measure.program import Program
from tokattn.measure.quantities import Row, Size
from tokattn.measure.stages import AttentionAlone, Decode, Prefill, weights
from tokattn.model.transformer import Transformer


def save_trace(folder: Path, model: Transformer, prefill: Prefill, decoding: Decode) -> None:
    """A run of its own, since tracing slows what it watches."""
    fill = prefill.bind(model)
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        with jax.profiler.TraceAnnotation("prefill"):
            prefilled = jax.block_until_ready(fill())
        with jax.profiler.TraceAnnotation("decode"):
            jax.block_until_ready(decoding.bind(model, prefilled)())


def mesh_columns(
    point: ModelPoint, weights_bytes: int, kv_bytes: int, prefill: Program, decode: Program
) -> Row:
    return {
        "devices": point.mesh.devices,
        "weights_per_device_bytes": weights_bytes,
        "kv_per_device_bytes": kv_bytes,
        "prefill_communication_bytes": prefill.communication_bytes,
        "decode_communication_bytes": decode.communication_bytes,
    }


def sizes(point: ModelPoint, model: Transformer, prefill: Prefill, decoding: Decode) -> Row:
    row, (_, cache) = prefill.size(model)
    if point.mesh.devices == 1:
        return row
    held = memory.buffer_bytes(model), memory.buffer_bytes(cache and cache.layers)
    return row | mesh_columns(point, *held, prefill.program, decoding.program)


def require_mesh_form(point: ModelPoint) -> None:
    if point.mesh.sequence > 1 and point.axes["kernel"] == "own":
        raise Unsupported(f"attention {point.axes['attention']} has no ring form for mesh.sequence")


def formulas(point: ModelPoint) -> Row:
    row = predictions.model_columns(point)
    if point.mesh.devices > 1:  # the peak's formula, like attention alone and the ceilings, is of one device
        return row | {"peak": Size("predicted", None)}
    return row | predictions.attention_columns(point) | predictions.time_columns(point)


def inference(point: ModelPoint, bench: Bench, attention: bool = True) -> Generator[Row, None, Row]:
    """Predicts, compiles, then measures, yielding columns as they become known. Returns the timed ones."""
    with point.mesh.entered(bench.device):
        one_device = point.mesh.devices == 1
        predicted = bench.keep(("formulas", point.shape_key), lambda: formulas(point))
        yield predicted
        require_mesh_form(point)
        alone = AttentionAlone(point, bench) if attention and one_device else None
        yield alone.columns if alone else {}
        prefill = Prefill(point, bench)
        yield prefill.columns
        bench.require_room(prefill.program.peak_bytes)
        decoding = Decode(point, bench)
        yield decoding.columns
        bench.require_room(decoding.program.peak_bytes)

        if alone and bench.first:  # while an accelerator's high-water mark is still low
            yield alone.size()
        timed: Row = alone.time() if alone else {}
        yield timed
        model = weights(point, bench)
        if bench.first:
            yield sizes(point, model, prefill, decoding)
        timed["prefill"], prefilled = prefill.time(model)
        timed["decode_per_token"] = decoding.time(model, prefilled)
        del prefilled
        yield timed
        if point.profile and bench.first:
            save_trace(bench.folder / "traces" / point.label, model, prefill, decoding)
        if point.training:
            from tokattn.measure.training import measure_step  # Optax is slow to import

            yield from measure_step(point, bench, model)
        if not one_device:
            return timed
        working_set, held = predicted["decode_traffic_bytes"], memory.buffer_bytes(model)
        limits = ceilings.measure(bench, point.config.dtype, working_set, held)
        shares = utilisation.columns(predicted, timed, limits, bench.device)
        yield shares
        return timed | shares
