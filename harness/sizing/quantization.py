"""Parse a checkpoint's quantization config into the storage format of each tensor."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any, NamedTuple

from harness.sizing.model_size import PROJECTION_ROLES, TensorRole

# Checkpoints and transformers wrap the same modules under different names.
_WRAPPER_PATTERN = re.compile(r"\b(model|language_model|backbone|transformer)\.")
_SKIP_KEYS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "llm_int8_skip_modules",
)


class QuantizationFormat(NamedTuple):
    name: str
    bits: int
    group_size: float = math.inf
    """Elements that share a scale; 0 for one scale per row."""
    scale_bits: int = 32
    """Bits per group, including the zero point."""
    column_bytes: int = 0
    """Bytes per column: GPTQ stores each column's group index."""
    shard_alignment: int = 1
    """The width of a rank's shard must be a multiple of this."""

    def compute_bytes(self, shape: Sequence[int]) -> int:
        element_count = math.prod(shape)
        scale_bits = element_count / (self.group_size or shape[-1]) * self.scale_bits
        return round((element_count * self.bits + scale_bits) / 8) + shape[-1] * self.column_bytes


FP8 = QuantizationFormat("fp8", 8)
INT8 = QuantizationFormat("int8", 8, group_size=0)
MXFP4 = QuantizationFormat("mxfp4", 4, group_size=32, scale_bits=8)
NVFP4 = QuantizationFormat("nvfp4", 4, group_size=16, scale_bits=8, shard_alignment=16)
NF4 = QuantizationFormat("bitsandbytes", 4, group_size=64)
LOAD_TIME_FORMATS = {
    **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_block", "fp8_per_channel"), FP8),
    **dict.fromkeys(("bitsandbytes", "bnb-4bit"), NF4),
    "bnb-8bit": INT8,
}
"""The `quantization` values that an engine can apply to unquantized weights at load time."""
_MODELOPT_FORMATS = {
    "FP8": FP8,
    "INT8": INT8,
    "NVFP4": NVFP4,
    "MXFP4": MXFP4,
    "MXFP8": QuantizationFormat("fp8", 8, group_size=32, scale_bits=8),
    "AWQ": QuantizationFormat("awq", 4, group_size=128, scale_bits=16, shard_alignment=128),
}


class ModuleMatcher:
    """Matches modules against a quantization config's names, globs and `re:` patterns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names, expressions = set(), []
        for pattern in patterns:
            if pattern.startswith("re:"):
                expressions.append(pattern[3:])
            elif "*" in pattern:
                glob = _WRAPPER_PATTERN.sub("", pattern)
                expressions += [translate(glob), translate(f"{glob}.*")]
            else:
                self._names.add(_WRAPPER_PATTERN.sub("", pattern))
        self._regex = re.compile("|".join(f"(?:{regex})" for regex in expressions) or "(?!)")

    def __contains__(self, module: str) -> bool:
        for alias in _iter_module_aliases(module):
            parts = alias.split(".")
            ends = range(len(parts) + 1)
            subpaths = (".".join(parts[start:end]) for end in ends for start in range(end))
            if self._regex.match(alias) or not self._names.isdisjoint(subpaths):
                return True
        return False


def _iter_module_aliases(module: str) -> Iterator[str]:
    """Yield the names of `module` in checkpoints, which unlike transformers store experts apart."""
    prefix, separator, _ = module.partition(".experts.")
    names = [f"{prefix}.experts.0.{leaf}" for leaf in ("up_proj", "w1")] if separator else []
    for name in (module, *names):
        for block in ("mlp", "block_sparse_moe", "ffn") if "experts" in name else ("mlp",):
            renamed = name.replace(".mlp.", f".{block}.")
            suffix = _WRAPPER_PATTERN.sub("", renamed)
            yield from (renamed, suffix, f"model.{suffix}", f"language_model.model.{suffix}")


@dataclass(frozen=True)
class QuantizationConfig:
    default_format: QuantizationFormat | None
    """The format of projections that match no entry of `module_formats`."""
    expert_format: QuantizationFormat | None
    module_formats: tuple[tuple[ModuleMatcher, QuantizationFormat], ...]
    skipped_modules: ModuleMatcher
    uses_fp8_cache: bool

    @property
    def formats(self) -> set[QuantizationFormat]:
        formats = [self.default_format, self.expert_format, *dict(self.module_formats).values()]
        return set(filter(None, formats))

    def get_format(self, tensor_name: str, role: TensorRole) -> QuantizationFormat | None:
        """Return None if unquantized, as embeddings, routers, norms, biases and towers are."""
        if role not in (*PROJECTION_ROLES, "head") or tensor_name.endswith("bias"):
            return None
        module = tensor_name.removesuffix(".weight")
        default = (role == "experts" and self.expert_format) or self.default_format
        matches = (format for matcher, format in self.module_formats if module in matcher)
        format = next(matches, None if role == "head" else default)
        return None if module in self.skipped_modules else format


def parse_quantization(
    settings: Mapping[str, Any], config: Mapping[str, Any]
) -> QuantizationConfig | None:
    """Return None if the quantization method in `settings` is not supported."""
    method = str(settings.get("quant_method")).lower()
    default_format, module_formats = _parse_method_format(method, settings), []
    expert_format = MXFP4 if method == "mxfp4" or config.get("expert_dtype") == "fp4" else None
    skipped = [name for key in _SKIP_KEYS for name in settings.get(key) or ()]
    if layers := settings.get("quantized_layers"):
        for algorithm in {layer["quant_algo"] for layer in layers.values()}:
            if not (format := _find_modelopt_format(algorithm)):
                return None
            names = (name for name in layers if layers[name]["quant_algo"] == algorithm)
            module_formats.append((ModuleMatcher(names), format))
        skipped = []
    elif groups := settings.get("config_groups"):
        for group in groups.values():
            targets = group.get("targets") or ["Linear"]
            format = _parse_group_format(group["weights"]) if group.get("weights") else None
            default_format = format if "Linear" in targets else default_format
            module_formats += [(ModuleMatcher(targets), format)] if format else []
    elif default_format and settings.get("lm_head"):
        module_formats.append((ModuleMatcher(["lm_head"]), default_format))
    # In GPTQ's `dynamic`, the prefix "-:" marks a pattern of unquantized modules.
    dynamic = settings.get("dynamic") if method == "gptq" else None
    skipped += [f"re:{rule[2:]}" for rule in dynamic or () if rule.startswith("-:")]
    uses_fp8_cache = bool(settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo"))
    quantization = QuantizationConfig(
        default_format, expert_format, tuple(module_formats), ModuleMatcher(skipped), uses_fp8_cache
    )
    return quantization if quantization.formats else None


def _parse_method_format(method: str, settings: Mapping[str, Any]) -> QuantizationFormat | None:
    match method:
        case "fp8" | "fbgemm_fp8":
            if block := settings.get("weight_block_size"):
                return FP8._replace(group_size=math.prod(block), shard_alignment=max(block))
            return FP8
        case "mxfp4":  # For the experts only.
            return None
        case "awq" | "gptq":
            bits = settings.get("bits") or settings.get("w_bit") or 4
            size = max(0, settings.get("group_size") or settings.get("q_group_size") or 128)
            column_bytes = 4 if method == "gptq" else 0
            return QuantizationFormat(method, bits, size, 16 + bits, column_bytes, max(1, size))
        case "bitsandbytes" if settings.get("load_in_4bit"):
            return NF4._replace(scale_bits=8) if settings.get("bnb_4bit_use_double_quant") else NF4
        case "bitsandbytes":
            return INT8._replace(name=method)
    return _find_modelopt_format(settings.get("quant_algo") or method.upper())


def _find_modelopt_format(algorithm: str) -> QuantizationFormat | None:
    """Look up a ModelOpt name such as FP8_PER_CHANNEL_PER_TOKEN, W4A16_NVFP4 or W4A8_AWQ."""
    return next(filter(None, map(_MODELOPT_FORMATS.get, algorithm.split("_"))), None)


def _parse_group_format(weights: Mapping[str, Any]) -> QuantizationFormat:
    """Parse the `weights` scheme of a compressed-tensors config group."""
    bits, size = weights["num_bits"], max(0, weights.get("group_size") or 0)
    if weights.get("type") == "float" and bits == 4:
        return MXFP4 if size == 32 else NVFP4
    # Engines run packed integers with their GPTQ kernels.
    name = "fp8" if weights.get("type") == "float" else "int8" if bits == 8 else "gptq"
    if block := weights.get("block_structure"):
        return QuantizationFormat(name, bits, math.prod(block), 16, shard_alignment=max(block))
    zero_bits = 0 if weights.get("symmetric", True) else bits
    return QuantizationFormat(name, bits, size, 16 + zero_bits, shard_alignment=max(1, size))
