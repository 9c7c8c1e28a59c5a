"""What a layer holds as it works through a prompt: the most of any of its stages, as XLA lays them out."""

from tokattn.theory.blocks import SCORE_BYTES
from tokattn.theory.chip import CPU, Chip, widens
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Experts, LayerSpec, Mlp

SMALLEST_TILE = 8  # fewer rows take no less time, which goes to reading the weights
LARGEST_TILE = 256  # enough rows for a matmul to run at full speed


def expert_tile(experts: Experts, tokens: int) -> int:
    """The rows that an expert takes at a time: about its even share, so that few are padding."""
    share = max(tokens * experts.active // experts.count, SMALLEST_TILE)
    return min(2 ** (share.bit_length() - 1), LARGEST_TILE, tokens)


def feed_forward_bytes(spec: LayerSpec, tokens: int, chip: Chip) -> int:
    feed_forward, config = spec.feed_forward, spec.config
    shared = tokens * mlp_token_bytes(feed_forward.shared, config, chip)
    if not (experts := feed_forward.experts):
        return shared
    expert = feed_forward.expert
    one_turn = expert_tile(experts, tokens) * mlp_token_bytes(expert, config, chip)
    one_turn += expert.inputs * expert.hidden * expert.width * config.item_bytes  # its matrix is copied out
    routing = tokens * experts.count * SCORE_BYTES
    # Experts add their outputs to a float32 sum, and read the normalised tokens.
    summing = tokens * config.d_model * (SCORE_BYTES + config.item_bytes)
    return summing + max(shared, routing, one_turn)


def mlp_token_bytes(mlp: Mlp, config: ModelConfig, chip: Chip) -> int:
    """The first matmul's result, and its activation."""
    item = config.item_bytes
    # An accelerator applies these as the matmul writes.
    if chip != CPU and (mlp.kind == "relu" or (mlp.kind == "gelu" and chip.is_before_ampere)):
        return (mlp.width + mlp.hidden) * item  # then its input and its result are the most
    adds_bias_apart = chip == CPU and mlp.bias and mlp.kind != "relu"  # before narrowing
    first = SCORE_BYTES if adds_bias_apart or widens(chip, config.dtype) else item
    return mlp.hidden * (mlp.inputs * first + item)


def head_bytes(config: ModelConfig, chip: Chip) -> int:
    """A T4's float16 matmul needs sides that 8 divides, so for another vocabulary XLA pads a copy."""
    is_padded = chip.is_before_ampere and config.dtype == "float16" and config.vocab_size % 8
    return config.vocab_size * config.d_model * config.item_bytes if is_padded else 0


def attention_bytes(spec: LayerSpec, context: int, batch: int, cached: bool, chip: Chip) -> int | None:
    """The larger of two stages: splitting the projections into Q, K and V, and attending."""
    variant, config = spec.mixer, spec.config
    if variant is None:
        return 0
    if (whole := variant.layer_bytes(config, context, batch, chip)) is not None:
        return whole
    if (added := variant.attention_bytes(config, context, batch, chip)) is None:
        return None
    each_entry = batch * context * config.item_bytes
    projected, inputs = (each_entry * entries for entries in variant.token_entries(config))
    if (config.qk_norm or config.qkv_bias) and widens(chip, config.dtype):  # these come before the narrowing
        projected = projected // config.item_bytes * SCORE_BYTES
    output = each_entry * config.heads * config.value_dim
    keys_and_values = each_entry * config.kv_heads * (config.head_dim + config.value_dim)
    is_in_cache = cached and batch * (variant.cache_bytes(config, context) or 0) == keys_and_values
    counted_already = keys_and_values if is_in_cache else 0
    has_two_buffers = (config.kernel, config.dtype, config.kv_heads) == ("xla", "float32", config.heads)
    if chip == CPU and has_two_buffers and config.layers > 1:
        added += added // 2  # several layers' pairs of score buffers are packed into three places, not two
    splitting = projected + inputs + (output if chip == CPU else 0)  # a CPU makes the output's buffer early
    attending = max(added, inputs + output)  # a kernel's own copies of Q, K and V take the place of these
    return max(splitting, attending) - counted_already


def prefill_bytes(config: ModelConfig, context: int, batch: int, cached: bool, chip: Chip) -> int | None:
    """Beside the weights and the cache. None if a variant does not say what its attention holds."""
    tokens = batch * context
    stages = [head_bytes(config, chip)]
    for spec in config.layer_counts:
        if (held := attention_bytes(spec, context, batch, cached, chip)) is None:
            return None
        stages += [held, feed_forward_bytes(spec, tokens, chip)]
    carried = (
        config.d_model * config.details.residual_streams + config.layers * config.details.layer_input_dim
    )
    residual = tokens * carried * config.item_bytes
    angles = context * config.head_dim if config.position == "rope" else 0  # their sines and cosines
    return residual + max(stages) + (angles + batch * config.vocab_size) * SCORE_BYTES
