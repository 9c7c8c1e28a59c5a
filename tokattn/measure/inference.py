"""The order in which a point goes through its stages."""

from collections.abc import Iterator
from pathlib import Path

import jax

from tokattn.devices import memory
from tokattn.errors import Unsupported
from tokattn.measure import predictions
from tokattn.measure.device import measure_ceilings
from tokattn.measure.point import Conditions, Point, Row
from tokattn.measure.stages import AttentionAlone, Decode, Prefill, compiled, weights
from tokattn.model.transformer import Transformer


def save_trace(folder: Path, model: Transformer, prefill: Prefill, decoding: Decode) -> None:
    """A run of its own, since tracing slows what it watches."""
    fill = prefill.bind(model)
    with jax.profiler.trace(folder, create_perfetto_trace=True):
        with jax.profiler.TraceAnnotation("prefill"):
            logits, cache = jax.block_until_ready(fill())
        with jax.profiler.TraceAnnotation("decode"):
            jax.block_until_ready(decoding.bind(model, logits, cache)())


def sizes(model: Transformer, prefill: Prefill, decoding: Decode, devices: int) -> Row:
    row, _, cache = prefill.fill(model)
    if devices == 1:
        return row
    return row | {
        "devices": devices,
        "weights_per_device_bytes": memory.buffer_bytes(model),
        "kv_per_device_bytes": memory.buffer_bytes(cache.layers),
        "prefill_communication_bytes": prefill.program.communication_bytes,
        "decode_communication_bytes": decoding.program.communication_bytes,
    }


def inference(point: Point, conditions: Conditions, attention: bool = True) -> Iterator[Row]:
    """Predicts, compiles, then measures, yielding columns as they become known."""
    with conditions.mesh.entered():
        spread = conditions.mesh.devices > 1
        row = predictions.model_columns(point, conditions.device.memory_bytes)
        if spread:  # the formulas for peaks, like attention alone and the ceilings, are those of one device
            row |= {"peak_predicted_bytes": None, "longest_context_tokens": None}
        else:
            row |= predictions.attention_columns(point)
        yield row
        if conditions.mesh.sequence > 1 and point.axes["kernel"] == "own":
            raise Unsupported(f"attention {point.axes['attention']} has no ring form for mesh.sequence")
        alone = compiled(AttentionAlone, point) if attention and not spread else None
        yield alone.columns if alone else {}
        prefill = compiled(Prefill, point)
        yield prefill.columns
        conditions.require_room(prefill.program.peak_bytes)
        decoding = compiled(Decode, point, conditions.new_tokens)
        yield decoding.columns
        conditions.require_room(decoding.program.peak_bytes)

        if alone:  # first, while an accelerator's high-water mark is still low
            yield alone.run(conditions.budget)
        model = weights(point)
        if conditions.first:
            yield sizes(model, prefill, decoding, conditions.mesh.devices)
        times, logits, cache = prefill.time(model, conditions.budget)
        yield times | decoding.time(model, logits, cache, conditions.budget)
        del cache
        if conditions.traces:
            save_trace(conditions.traces, model, prefill, decoding)
        if conditions.training:
            from tokattn.measure.training import measure_step  # Optax is slow to import

            yield from measure_step(point, conditions, model)
        if conditions.probes and not spread:
            room = conditions.device.memory_bytes - memory.buffer_bytes(model)
            yield {"ceilings": measure_ceilings(conditions.device, point.config.dtype, room)}
