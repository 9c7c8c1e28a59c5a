"""Reads how a checkpoint says that its weights are stored: each tool's own words, for each matrix."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokattn.errors import Unsupported, first_line, require_count
from tokattn.families.family import NAMES, OUTSIDE_LAYERS, Family, Fields
from tokattn.families.pieces import repeating
from tokattn.theory import formats
from tokattn.theory.formats import WHOLE, ByMatrix, Format, Quantization

# What a wrapper or a base class puts before a module's name.
PREFIXES = (
    *("", "model.", "language_model.", "model.language_model.", "language_model.model."),
    *("backbone.", "transformer.", "gpt_neox.", "model.decoder."),
)
PREFIX = re.compile("^(" + "|".join(sorted(map(re.escape, PREFIXES), key=len, reverse=True)) + ")")
SKIPPING_KEYS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules"),
)
MLX_EXPERTS = re.compile(r"^(layers\.\d+)\.(?:\w+\.)*(?:switch_\w+|experts)\.(\w+)$")
MLX_EXPERT_PARTS = {"fc1": "up", "fc2": "down"}
FP8_BY_MATRIX = dataclasses.replace(formats.FP8, block=(WHOLE, WHOLE))
FP8_BY_ROW = dataclasses.replace(formats.FP8, block=(1, WHOLE))
# Our name for a matrix and their names for it, to its format. None is the model's dtype.
Rule = Callable[[str, list[str]], Format | None]


class Modules:
    """A list that names modules by any run of their name's parts, a wildcard, or `re:` and an expression."""

    def __init__(self, listed: Iterable[str] | None) -> None:
        self.exact: dict[str, str] = {}
        self.patterns: dict[str, re.Pattern[str]] = {}
        for entry in [listed] if isinstance(listed, str) else listed or ():
            short = PREFIX.sub("", entry).removesuffix(".weight").strip(".")
            if entry.startswith("re:"):
                self.patterns[entry] = re.compile(entry[3:])
            elif "*" in entry:
                runs = (
                    fnmatch.translate(f"{head}{short}{tail}") for head in ("", "*.") for tail in ("", ".*")
                )
                self.patterns[entry] = re.compile("|".join(runs))
            else:
                self.exact[short] = entry

    def find(self, names: list[str]) -> str | None:
        """The entry that names a matrix, or else the nearest module around it."""
        for parts in (name.split(".") for name in names):
            for stop in range(len(parts), 0, -1):
                for start in range(stop):
                    if entry := self.exact.get(".".join(parts[start:stop])):
                        return entry
        whole = [prefix + name for name in names for prefix in PREFIXES]
        return next((entry for entry, one in self.patterns.items() if any(map(one.match, whole))), None)


def _in_layers(format: Format, head: bool = False) -> Rule:
    return lambda ours, theirs: (
        format if ours not in formats.USUALLY_PLAIN or (head and ours == "head") else None
    )


def _bits(stated: Fields, *keys: str) -> int:
    if (bits := next((stated[key] for key in keys if stated.get(key) is not None), None)) is None:
        raise Unsupported("its config does not say to how many bits")
    require_count(**{keys[0]: bits})
    return bits


def _group(size: Any) -> tuple[int, int]:
    """-1 stands for a whole row."""
    if size != -1:
        require_count(group_size=size)
    return 1, WHOLE if size == -1 else size


def _block(sizes: Any) -> tuple[int, int]:
    rows, columns = map(int, sizes.split("x")) if isinstance(sizes, str) else sizes
    require_count(block_rows=rows, block_columns=columns)
    return rows, columns


def _fp8(stated: Fields) -> Rule:
    sizes = stated.get("weight_block_size")
    usual = _in_layers(dataclasses.replace(formats.FP8, block=_block(sizes)) if sizes else FP8_BY_MATRIX)
    if stated.get("expert_dtype") != "fp4":  # DeepSeek-V4
        return usual
    return lambda ours, theirs: formats.MXFP4 if ours.startswith("mlp.experts.") else usual(ours, theirs)


def _mxfp4(stated: Fields) -> Rule:
    """transformers stores only experts in it, whatever else the config leaves unnamed."""
    return lambda ours, theirs: formats.MXFP4 if ours.startswith("mlp.experts.") else None


def _awq(stated: Fields) -> Rule:
    bits = _bits(stated, "bits", "w_bit")
    group = _group(stated.get("group_size", stated.get("q_group_size", 128)))
    return _in_layers(Format(f"int{bits}", bits, group, 16 + bits * stated.get("zero_point", True)))


def _gptq(stated: Fields) -> Rule:
    only = Modules([name for step in stated.get("modules_in_block_to_quantize") or () for name in step])
    # GPTQModel's exceptions: "-:" leaves what an expression matches alone, and "+:" gives it other settings.
    changes = {
        re.sub(r"^([+-]:)?", "re:", key): (key, value) for key, value in (stated.get("dynamic") or {}).items()
    }
    changed = Modules(changes)
    _bits(stated, "bits")

    def rule(ours: str, theirs: list[str]) -> Format | None:
        key, own = changes.get(changed.find(theirs) or "", ("", {}))
        if key.startswith("-:") or (only.exact and ours != "head" and not only.find(theirs)):
            return None
        bits, group = _bits(stated | own, "bits"), _group((stated | own).get("group_size", 128))
        format = Format(f"int{bits}", bits, group, 16 + bits, column_bits=32)
        return _in_layers(format, head=bool(stated.get("lm_head")))(ours, theirs)

    return rule


def _mlx_format(stated: Fields) -> Format:
    if (mode := stated.get("mode", "affine")) == "affine":  # a 16-bit scale and a 16-bit offset
        bits = _bits(stated, "bits")
        return Format(f"int{bits}", bits, _group(stated.get("group_size", 64)), 32)
    named = {one.name: one for one in (formats.MXFP4, formats.MXFP8, formats.NVFP4)}
    if mode not in named:
        raise Unsupported(f"tokattn does not know MLX's mode {mode!r}")
    return named[mode]


def _mlx_entries(stated: Fields) -> Fields:
    """Those for single modules. A layer's stack of experts has many names, which become one here."""

    def unified(found: re.Match[str]) -> str:
        return f"{found[1]}.mlp.experts.{MLX_EXPERT_PARTS.get(found[2], found[2].removesuffix('_proj'))}"

    own = {name: value for name, value in stated.items() if isinstance(value, dict | bool)}
    return {MLX_EXPERTS.sub(unified, PREFIX.sub("", name)): value for name, value in own.items()}


def _mlx(stated: Fields) -> Rule:
    """It takes tables and the head too. Any module may have its own entry."""
    own = _mlx_entries(stated)
    listed, usual = Modules(own), _mlx_format(stated)

    def rule(ours: str, theirs: list[str]) -> Format | None:
        if ours.startswith("mlp.experts."):
            theirs = [".".join([*theirs[0].split(".")[:2], ours])]
        entry = own.get(listed.find(theirs) or "", True)
        return _mlx_format(entry) if isinstance(entry, dict) else usual if entry else None

    return rule


def _require_mlx_entries_known(stated: Fields, family: Family) -> None:
    known = {
        name for ours in NAMES | family.names for name in (f"layers.0.{ours}", *family.spellings(ours, 0))
    }
    for name, entry in _mlx_entries(stated).items():
        differs = isinstance(entry, dict) and _mlx_format(entry) != _mlx_format(stated)
        if differs and name.startswith("layers.") and re.sub(r"\d+", "0", name, count=1) not in known:
            raise Unsupported(f"it gives other settings to {name}, which tokattn cannot place")


def _type_name(scheme: Mapping[str, Any]) -> str:
    return f"{'fp' if scheme.get('type') == 'float' else 'int'}{scheme.get('num_bits')}"


def _compressed_format(group: Fields) -> Format | None:
    if not (weights := group.get("weights")):
        return None
    bits, size, name = _bits(weights, "num_bits"), weights.get("group_size"), _type_name(weights)
    microscaled = {("fp4", 16): formats.NVFP4, ("fp4", 32): formats.MXFP4, ("fp8", 32): formats.MXFP8}
    if not (format := microscaled.get((name, size or 0))):
        block = (
            (WHOLE, WHOLE)
            if weights.get("strategy", "tensor") == "tensor" and not size
            else _group(size or -1)
        )
        block = _block(weights["block_structure"]) if weights.get("block_structure") else block
        zero_point = 0 if weights.get("symmetric", True) else bits
        format = Format(name, bits, block, 16 + zero_point)
    # Weights are brought to the activations' type.
    arithmetic = _type_name(group["input_activations"]) if group.get("input_activations") else None
    return dataclasses.replace(format, arithmetic=arithmetic if arithmetic in formats.ARITHMETIC else None)


def _compressed_tensors(stated: Fields) -> Rule:
    if (stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("it is also stored sparsely")
    if stated.get("format") == "dense":  # rounded, but saved at full width
        return lambda ours, theirs: None
    if not (groups := stated.get("config_groups")):
        if stated.get("kv_cache_scheme"):
            return lambda ours, theirs: None
        raise Unsupported("its config does not say to how many bits")
    by_target = {name: _compressed_format(group) for group in groups.values() for name in group["targets"]}
    targets = Modules(by_target)

    def rule(ours: str, theirs: list[str]) -> Format | None:
        if entry := targets.find(theirs):
            return by_target[entry]
        if ours in ("embedding", "layer_inputs.table"):
            return by_target.get("Embedding")
        return by_target.get("Linear") if ours == "head" or ours not in formats.USUALLY_PLAIN else None

    return rule


def _modelopt_format(stated: Fields) -> Format | None:
    if (algorithm := stated.get("quant_algo")) is None:  # only its cache is quantised
        return None
    int4 = Format("int4", 4, _group(stated.get("group_size") or 128), 32)
    nvfp4 = dataclasses.replace(formats.NVFP4, block=_group(stated.get("group_size") or 16))
    known = {
        **dict.fromkeys(("NVFP4", "NVFP4_AWQ"), nvfp4),
        "W4A16_NVFP4": nvfp4.weights_only(),
        "FP8": FP8_BY_MATRIX,
        "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
        **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), formats.FP8),
        "MXFP8": formats.MXFP8,
        "W4A16_AWQ": int4,
        "W4A8_AWQ": dataclasses.replace(int4, arithmetic="fp8"),
        "W8A8_SQ_PER_CHANNEL": formats.INT8,
    }
    if (format := known.get(algorithm.upper())) is None:
        raise Unsupported(f"tokattn does not know ModelOpt's {algorithm!r}")
    return format


def _modelopt(stated: Fields) -> Rule:
    if layers := stated.get("quantized_layers"):
        listed = Modules(layers)
        return lambda ours, theirs: _modelopt_format(layers.get(listed.find(theirs), {}))
    if "quant_algo" not in stated:
        return _compressed_tensors(stated)
    format = _modelopt_format(stated)
    return _in_layers(format) if format else lambda ours, theirs: None


def _bitsandbytes(stated: Fields) -> Rule:
    if stated.get("load_in_8bit"):
        return _in_layers(dataclasses.replace(formats.INT8, scale_bits=32))
    if not stated.get("load_in_4bit"):
        raise Unsupported("its config does not say to how many bits")
    scale_bits = 8 + 32 / 256 if stated.get("bnb_4bit_use_double_quant") else 32
    return _in_layers(
        Format("nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4", 4, (1, 64), scale_bits)
    )


METHODS: dict[str, Callable[[Fields], Rule]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda stated: _in_layers(FP8_BY_ROW),
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}


def declared(stated: Fields, beside: Fields | None) -> Fields | None:
    """From wherever it stands. `beside` is a `hf_quant_config.json`, which ModelOpt's loaders read first."""
    if beside:
        return {**beside.get("quantization", beside), "quant_method": "modelopt"}
    for config in (stated, stated.get("text_config") or {}):
        if isinstance(found := config.get("quantization"), dict) and found:
            return {"quant_method": "mlx"} | found
        for key, method in (("quantization_config", None), ("compression_config", "compressed-tensors")):
            if found := config.get(key):
                method = "modelopt" if "quant_algo" in found else method
                return {"quant_method": method, "expert_dtype": config.get("expert_dtype")} | found
    return None


def _cache_dtype(stated: Fields) -> str | None:
    scheme = stated.get("kv_cache_quant_algo") or stated.get("kv_cache_scheme")
    if isinstance(scheme, Mapping):
        scheme = _type_name(scheme)
    return str(scheme).lower() if str(scheme).lower() in ("fp8", "int8") else None


def _by_matrix(stated: Fields, rule: Rule, family: Family) -> Callable[[int | None], ByMatrix]:
    skipped = Modules([name for key in SKIPPING_KEYS for name in stated.get(key) or ()])

    def in_layer(layer: int | None) -> ByMatrix:
        found = []
        for ours in NAMES | family.names:
            if (ours in OUTSIDE_LAYERS) == (layer is None):
                # The first expert stands for its layer's.
                theirs = [name.format(expert=0) for name in family.spellings(ours, layer)]
                if not skipped.find(theirs) and (format := rule(ours, theirs)):
                    found.append((ours, format))
        return tuple(found)

    return in_layer


def quantization(stated: Fields, family: Family, layers: int, has_experts: bool) -> Quantization:
    """One that cannot be read says why, since only counting it as stored depends on that."""
    method = str(stated["quant_method"] or "method not stated").lower()
    unknown = functools.partial(Quantization, method)
    if method not in METHODS:
        return unknown(unknown=f"tokattn does not know its method ({method})")
    if method == "bitsandbytes" and has_experts:
        return unknown(unknown="its config does not say whether bitsandbytes took the experts")
    try:
        if method == "mlx":
            _require_mlx_entries_known(stated, family)
        in_layer = _by_matrix(stated, METHODS[method](stated), family)
        by_layer = repeating(list(map(in_layer, range(layers))))
        return Quantization(method, by_layer, in_layer(None), cache=_cache_dtype(stated))
    except Unsupported as error:
        return unknown(unknown=str(error))
    except (ValueError, TypeError, LookupError, AttributeError, re.error) as error:
        return unknown(unknown=f"its {method} settings cannot be read ({first_line(error)})")
