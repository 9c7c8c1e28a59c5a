"""Softmax attention as a variant: its parts, how they combine, and the costs that follow from them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import nnx
from jaxtyping import Array, Float

from tokattn.attention import part_costs, part_memory
from tokattn.attention.eviction import BOOKKEEPING_BYTES, Eviction
from tokattn.attention.kernels import Workload
from tokattn.attention.mask import Mask
from tokattn.attention.mask_rule import MaskRule
from tokattn.attention.part import Part
from tokattn.attention.positions import Span
from tokattn.attention.scoring import ScoreMod
from tokattn.attention.selection import Selection
from tokattn.attention.shared_cache import Borrower, Lender
from tokattn.attention.softmax import Attention, Inputs, Parts, SoftmaxAttention
from tokattn.attention.storage import Codec, Storage
from tokattn.attention.variant import Core, Mixer, Variant
from tokattn.errors import Unsupported, UserError
from tokattn.theory import blocks
from tokattn.theory.chip import Chip
from tokattn.theory.config import ModelConfig
from tokattn.theory.layers import Choosing, Matrices, token_flops


class Heads(NamedTuple):
    """The sizes that attention works with in one pass."""

    kv_heads: int
    key_dim: int
    value_dim: int


@dataclasses.dataclass(frozen=True, repr=False)
class Softmax(Variant):
    """With no parts it is full attention. A subclass may change the projections, as `latent` does."""

    parts: tuple[Part, ...] = dataclasses.field(default=(), kw_only=True)
    ranks: ClassVar[bool] = True  # False if its selection's choices come from another layer

    # Its parts, and how they combine

    def __post_init__(self) -> None:
        kinds = [part.kind for part in self.parts if not isinstance(part, ScoreMod)]
        if repeated := [kind for kind in kinds if kinds.count(kind) > 1]:
            raise UserError(
                f"attention {self.name} may have only one {repeated[0]}: write them as one function"
            )
        for part in self.parts:
            if differing := [key for key, value in part.arguments if repr(value) != repr(self.settings[key])]:
                raise UserError(
                    f"the parts of attention {self.name} differ in {differing[0]}: give them one value"
                )
        if self.eviction and self.selection and (self.selection.has("index") or self.selection.has("params")):
            raise Unsupported(f"attention {self.name}: an evicting cache holds no index, so drop either part")

    def __rand__(self, other: Any) -> "Softmax":
        return _named(other).__and__(self) if isinstance(other, str) else NotImplemented

    def __and__(self, other: Any) -> Any:
        other = _named(other) if isinstance(other, str) else other
        if not isinstance(other, Softmax) or Softmax not in (type(self), type(other)):
            return super().__and__(other)
        parts = [
            part for part in (*self.parts, *other.parts) if not (part.is_built_in and part.name == "full")
        ]
        return dataclasses.replace(other if type(self) is Softmax else self, parts=tuple(parts) or self.parts)

    def unrounded(self) -> Self:
        """Without any storage format of its own."""
        parts = tuple(part for part in self.parts if not isinstance(part, Storage))
        return dataclasses.replace(self, parts=parts)

    def _part[Kind: Part](self, kind: type[Kind]) -> Kind | None:
        return next((part for part in self.parts if isinstance(part, kind)), None)

    @property
    def mask_rule(self) -> MaskRule | None:
        return self._part(MaskRule)

    @property
    def selection(self) -> Selection | None:
        return self._part(Selection)

    @property
    def eviction(self) -> Eviction | None:
        return self._part(Eviction)

    @property
    def score_mods(self) -> tuple[ScoreMod, ...]:
        return tuple(part for part in self.parts if isinstance(part, ScoreMod))

    @property
    def mask(self) -> Mask:
        return self.mask_rule.mask if self.mask_rule else Mask()

    @property
    def name(self) -> str:
        return "&".join(part.name for part in self.parts) or "full"

    def __repr__(self) -> str:
        return " & ".join(map(repr, self.parts))

    @property
    def definitions(self) -> tuple[Any, ...]:
        return tuple(part.functions.main for part in self.parts)

    @property
    def own_settings(self) -> dict[str, Any]:
        return {key: value for key, value in super().settings.items() if key != "parts"}

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for part in self.parts for key, value in part.arguments} | self.own_settings

    def with_settings(self, settings: dict[str, Any]) -> Self:
        if unknown := settings.keys() - self.settings.keys():
            raise UserError(f"attention {self.name} has no setting {min(unknown)!r}")
        own = {key: value for key, value in settings.items() if key in self.own_settings}
        return dataclasses.replace(self, parts=tuple(part.configured(settings) for part in self.parts), **own)

    def with_mask_pinned(self) -> Self:
        parts = tuple(part.pinned() if isinstance(part, MaskRule) else part for part in self.parts)
        return self if parts == self.parts else dataclasses.replace(self, parts=parts)

    @property
    def is_opaque(self) -> bool:
        return any(not (part.is_built_in or isinstance(part, MaskRule)) for part in self.parts)

    @property
    def is_plain(self) -> bool:
        keep = self.mask_rule and self.mask_rule.keep
        return type(self) is Softmax and self.parts == (self.mask_rule,) and not (keep and keep.moves_sinks)

    def refusal_for(self, use: str) -> str | None:
        if self.eviction and self.eviction.acts_on_prompt:
            return "it acts once, at the end of a whole prompt"
        if use == "training" and self.selection and self.selection.has("params"):
            return "no gradient passes through a choice, so its ranking would stay random"
        return None

    # The layer

    def heads(self, config: ModelConfig, prompt: bool) -> Heads:
        return Heads(config.kv_heads, config.head_dim, config.value_dim)

    def cache_heads(self, config: ModelConfig) -> int:
        return self.heads(config, prompt=False).kv_heads

    def vector_sizes(self, config: ModelConfig) -> tuple[int, ...]:
        """What a token adds to each KV head's cache."""
        return config.head_dim, config.value_dim

    def query_width(self, config: ModelConfig) -> int:
        return config.d_model

    def uses_kernel(self) -> bool:
        """Whether a prompt does."""
        return not (self.selection or (self.eviction and self.eviction.acts_at_each_token(prompt=True)))

    def _codec(self, config: ModelConfig, size: int) -> Codec:
        return Codec(self._part(Storage) or config.stored_dtype, size)

    def _ranking(self, config: ModelConfig) -> part_costs.Ranking | None:
        if not self.selection:
            return None
        kv_heads, key_dim, _ = self.heads(config, prompt=False)
        return part_costs.ranking(self.selection, config, kv_heads, key_dim, self.query_width(config))

    def _index_codec(self, config: ModelConfig) -> Codec | None:
        if self.eviction or not (self.selection and (ranking := self._ranking(config))):
            return None
        has_index = self.selection.has("index")
        return self._codec(config, ranking.size) if has_index else Codec(config.dtype, ranking.size)

    def parts_for(self, config: ModelConfig) -> Parts:
        mask = self.mask
        if mask.keep and mask.keep.moves_sinks:
            if config.position in ("learned", "sinusoidal"):
                raise Unsupported(
                    f"attention {self.name} cannot renumber {config.position} positions: use sinks"
                )
            if mask.sees or self.selection or self.eviction:
                raise Unsupported(
                    f"attention {self.name} counts positions within the cache, which needs "
                    "sees_all_kept=True, and neither a selection nor an eviction rule"
                )
        codecs = tuple(self._codec(config, size) for size in self.vector_sizes(config))
        kv_heads = self.heads(config, prompt=False).kv_heads
        index = self._index_codec(config)
        return Parts(mask, self.score_mods, self.selection, self.eviction, kv_heads, codecs, index)

    def build(self, config: ModelConfig, rngs: nnx.Rngs) -> Mixer:
        borrows = config.details.kv_from is not None
        layer = Borrower if borrows else Lender if config.details.lends_kv else SoftmaxAttention
        return layer(self.parts_for(config), config, rngs)

    @property
    def can_share_cache(self) -> bool:
        keep = self.mask_rule and self.mask_rule.keep
        return type(self) is Softmax and not (self.selection or self.eviction or (keep and keep.moves_sinks))

    # Its costs

    def matrices(self, config: ModelConfig) -> Matrices:
        return blocks.projections(config)

    def params(self, config: ModelConfig) -> int:
        return blocks.projection_params(config) + self.part_params(config)

    def part_params(self, config: ModelConfig) -> int:
        shapes = [part.param_shapes(config, query_width=self.query_width(config)) for part in self.parts]
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    def projection_flops(self, config: ModelConfig) -> int:
        return token_flops(blocks.projections(config)) + self.index_flops(config)

    def index_flops(self, config: ModelConfig) -> int:
        return ranking.token_flops if self.ranks and (ranking := self._ranking(config)) else 0

    def stored_dtype(self, config: ModelConfig) -> str:
        return "custom" if self._part(Storage) else config.stored_dtype

    def held(self, context: int) -> int:
        """The tokens in the cache."""
        keep = self.mask_rule.keep if self.mask_rule else None
        if self.eviction:
            return min(context, self.eviction.size(keep))
        return min(context, keep.size) if keep and not self.selection else context

    def _token_bytes(self, config: ModelConfig) -> int:
        vectors = sum(self._codec(config, size).nbytes for size in self.vector_sizes(config))
        kv_heads = self.heads(config, prompt=False).kv_heads
        return kv_heads * (vectors + (BOOKKEEPING_BYTES if self.eviction else 0))

    def _summary_bytes(self, config: ModelConfig) -> int:
        ranking, codec = self._ranking(config), self._index_codec(config)
        return ranking.rows * codec.nbytes if self.ranks and ranking and codec else 0

    def cache_bytes(self, config: ModelConfig, context: int) -> int:
        if config.details.kv_from is not None:
            return 0
        summaries = self.selection.blocks(context) * self._summary_bytes(config) if self.selection else 0
        return self.held(context) * self._token_bytes(config) + summaries

    def cache_traffic_bytes(self, config: ModelConfig, start: int, stop: int) -> int | None:
        """A prompt writes all that the cache keeps. A later pass need touch only what its queries see."""
        if start == 0:
            return self.cache_bytes(config, stop)
        if self._depends_on_text():
            return None
        tokens, summaries = self.held(stop), 0
        if self.selection and not self.eviction:  # at best, all its queries choose as the last does
            tokens = max(self.pairs(stop - 1, stop), stop - start)
            summaries = max(self._rankings(stop - 1, stop), 1)
        elif self.mask_rule and not self.mask_rule.sees_all_kept:
            tokens = min(tokens, self.mask_rule.keys_seen(start, stop))
        return tokens * self._token_bytes(config) + summaries * self._summary_bytes(config)

    def _depends_on_text(self) -> bool:
        """How much of what another part picks is hidden by a mask with holes, no formula can say."""
        return bool(self.mask_rule and not self.mask_rule.sees_all_kept and (self.selection or self.eviction))

    def _mask_pairs(self, start: int, stop: int) -> int:
        return self.mask_rule.pairs(start, stop) if self.mask_rule else blocks.causal_pairs(start, stop)

    def pairs(self, start: int, stop: int) -> int:
        """Of queries and keys. Where parts combine it is the fewest that any of them allows."""
        counts = [self._mask_pairs(start, stop)]
        if self.eviction and self.eviction.acts_at_each_token(prompt=start == 0):
            counts.append(blocks.causal_pairs(start, stop, self.eviction.size(None)))
        if self.selection:
            counts.append(self.selection.pairs(stop) - self.selection.pairs(start))
        return min(counts)

    def _rankings(self, start: int, stop: int) -> int:
        """The summaries that those queries must rank."""
        if not (self.selection and self.ranks):
            return 0
        seen = self._mask_pairs(start, stop)
        if self.eviction:
            seen = min(seen, blocks.causal_pairs(start, stop, self.eviction.size(None)))
        return min(
            self.selection.rankings(stop) - self.selection.rankings(start), seen // self.selection.block
        )

    def _flops_formula(self, config: ModelConfig) -> Callable[[int, int], int]:
        """It traces the parts' functions once, however many lengths are then asked about."""
        each_rank = ranking.flops if (ranking := self._ranking(config)) else 0
        is_users_rule = self.eviction and not self.eviction.is_built_in  # the built-in ones have no matmuls
        each_eviction = part_costs.eviction_flops(self.parts_for(config), config) if is_users_rule else 0

        def flops(start: int, stop: int) -> int:
            _, key_dim, value_dim = self.heads(config, prompt=start == 0)
            total = self.pairs(start, stop) * blocks.pair_flops(config.heads, key_dim, value_dim)
            if self.eviction and self.eviction.acts_at_each_token(prompt=start == 0):
                total += each_eviction * (stop - max(start, self.held(stop)))
            return total + each_rank * self._rankings(start, stop)

        return flops

    def flops(self, config: ModelConfig, start: int, stop: int) -> int | None:
        return None if self._depends_on_text() else self._flops_formula(config)(start, stop)

    def choosing(self, config: ModelConfig, start: int, stop: int) -> Choosing | None:
        if not (self.selection and (ranking := self._ranking(config))):
            return None
        ranked, runs = self._rankings(start, stop), self.pairs(start, stop) // self.selection.block
        return Choosing(ranking.flops * ranked, ranking.rows * ranked, ranking.rows * runs)

    def summed_flops(self, config: ModelConfig, contexts: range, cached: bool) -> int | None:
        if self._depends_on_text():
            return None
        flops, first, last = self._flops_formula(config), contexts[0], contexts[-1]
        if self.selection or self.eviction:
            return sum(flops(context - 1 if cached else 0, context) for context in contexts)
        if cached:  # the first step stands apart, since a sequence's first token is a prompt
            return flops(first - 1, first) + (flops(first, last) if last > first else 0)
        pairs = (
            self.mask_rule.summed_pairs(contexts) if self.mask_rule else blocks.summed_causal_pairs(contexts)
        )
        _, key_dim, value_dim = self.heads(config, prompt=True)
        return pairs * blocks.pair_flops(config.heads, key_dim, value_dim)

    def workload(self, config: ModelConfig, context: int) -> Workload | None:
        if not self.uses_kernel():
            return None
        mask = self.mask_rule.outline if self.mask_rule else Mask()
        moves_sinks = bool(mask.keep and mask.keep.moves_sinks)
        if mask.keep and moves_sinks:
            mask = Mask(dataclasses.replace(mask.keep, first=0, renumbered=False))
        sizes = (context, context, config.heads, *self.heads(config, prompt=True))
        biased, needs_log_total = config.position == "alibi", moves_sinks or config.extras.sink_logits
        return Workload(*sizes, config.dtype, mask, biased, True, bool(self.score_mods), needs_log_total)

    def attention_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int:
        if not (workload := self.workload(config, context)):
            parts, ranking = self.parts_for(config), self._ranking(config)
            return batch * part_memory.without_kernel(parts, ranking, config, context, batch, chip)
        by_kernel = super().attention_bytes(config, context, 1, chip) or 0
        keep = self.mask_rule and self.mask_rule.keep
        return batch * (
            part_memory.with_sinks_apart(by_kernel, workload, chip)
            if keep and keep.moves_sinks
            else by_kernel
        )

    def layer_bytes(self, config: ModelConfig, context: int, batch: int, chip: Chip) -> int | None:
        if not (self.selection or self.eviction):
            return None
        attention = self.attention_bytes(config, context, batch, chip)
        return part_memory.whole_layer(attention, self.parts_for(config), config, context, batch, chip)

    def core(self, config: ModelConfig, batch: int, context: int) -> Core:
        """Any parameters of its parts are as they start out. An index is made from `x`, the last input."""
        pinned, has_index = self.with_mask_pinned(), bool(self.selection and self.selection.has("index"))
        kv_heads, key_dim, value_dim = self.heads(config, prompt=True)
        sizes = [(config.heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
        if not self.uses_kernel():
            sizes = [sizes[0], *((kv_heads, size) for size in self.vector_sizes(config))]
        count = len(sizes) - 1
        sizes_of_index = [(self.query_width(config),), (config.d_model,)] if has_index else []

        def attend(q: Float[Array, "B T N H"], *rest: Array) -> Float[Array, "B T N V"]:
            codecs = tuple(Codec(config.dtype, x.shape[-1]) for x in rest[:count])
            parts = dataclasses.replace(pinned.parts_for(config), kv_heads=kv_heads, codecs=codecs)
            layer = Attention(parts, config, nnx.Rngs(0), self.query_width(config))
            query_input, x = rest[count:] or (None, None)
            inputs = Inputs(lambda positions: q, rest[:count], key_dim**-0.5, x, query_input)
            return layer(inputs, Span.whole(batch, context), None)[0]

        shapes = ((batch, context, *size) for size in (*sizes, *sizes_of_index))
        return Core(attend, tuple(jax.ShapeDtypeStruct(shape, config.dtype) for shape in shapes))


def _named(name: str) -> Softmax:
    from tokattn.attention.pattern import combined  # which builds on this file

    return combined(name)
