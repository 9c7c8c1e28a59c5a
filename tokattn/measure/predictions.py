"""A point's columns by formula. They share no code with what is compiled or measured."""

from tokattn.measure.model_point import ModelPoint
from tokattn.measure.quantities import Row, Size
from tokattn.theory import costs
from tokattn.theory.times.prediction import Deployment, predict


def times(batch: int, each: int | None) -> int | None:
    return None if each is None else batch * each


def attention_columns(point: ModelPoint) -> Row:
    (variant, config), context = point.layer, point.context
    return {
        "scores": Size("predicted", times(point.batch, variant.scores_bytes(config, context, point.chip))),
        "attention": Size("predicted", variant.attention_bytes(config, context, point.batch, point.chip)),
        "attention_flops": times(point.batch, variant.flops(config, 0, context)),
    }


def time_columns(point: ModelPoint) -> Row:
    if point.hardware is None or not point.cached:
        return {}
    predicted = vars(predict(point.config, point.hardware, point.context, point.batch, Deployment()))
    return {name: value for name, value in predicted.items() if "_predicted_" in name}


def model_columns(point: ModelPoint) -> Row:
    config, context, batch, cached = point.config, point.context, point.batch, point.cached
    decode_start = context - 1 if cached else 0
    prefill = costs.forward_flops(config, 0, context, batch)
    decode = costs.forward_flops(config, decode_start, context, batch)
    return {
        "params": costs.params(config),
        "weights_bytes": costs.weight_bytes(config),
        "kv": Size("predicted", costs.kv_bytes(config, context, batch) if cached else 0),
        "peak": Size("predicted", costs.peak_bytes(config, context, batch, cached, point.chip)),
        "prefill_flops": prefill and prefill.total,
        "prefill_attention_flops": prefill and prefill.attention,
        "prefill_traffic_bytes": costs.forward_bytes(config, 0, context, batch, cached=cached),
        "decode_flops": decode and decode.total,
        "decode_attention_flops": decode and decode.attention,
        "decode_traffic_bytes": costs.forward_bytes(config, decode_start, context, batch, cached=cached),
        "past_model_limit": context > (config.max_context or context),
        "emulated_dtype": config.dtype == "bfloat16" and point.chip.is_before_ampere,
    }
