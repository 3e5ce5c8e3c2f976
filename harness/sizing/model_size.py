"""A model's dimensions and tensor sizes, independent of the hardware."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import add
from typing import Literal, NamedTuple

TensorRole = Literal["embedding", "head", "matrix", "kv", "latent", "experts", "small", "tower"]
"""How a tensor is sharded: `kv` by KV head; `latent` (MLA's inputs) and `small` are replicated.

`tower` is any tensor of an image or audio encoder.
"""
PROJECTION_ROLES: tuple[TensorRole, ...] = ("matrix", "kv", "latent", "experts")
"""The roles that quantization applies to."""

_LAYER_PATTERN = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_TOWER_PATTERN = re.compile(r"vision|visual|audio|image|speech|projector|connector")
_ROUTER_PATTERN = re.compile(r"router|\.(gate|shared_expert_gate)\.")
_MAX_VOCABULARY_PADDING = 1024


class LayerCache(NamedTuple):
    """The per-request cache of one layer."""

    head_count: int = 0
    """The KV heads, by which tensor parallelism shards the cache; 1 for MLA."""
    elements_per_head: int = 0
    """Key plus value elements per head and token."""
    window_tokens: int | None = None
    state_bytes: int = 0
    """A recurrent layer's state, independent of the sequence length."""


@dataclass(frozen=True)
class ModelDimensions:
    layer_count: int
    hidden_size: int
    head_count: int
    vocab_size: int
    intermediate_size: int
    expert_count: int = 0
    expert_width: int = 0
    rotary_elements: int = 0
    """The size of the sine and cosine table, which engines precompute for the full context."""
    context_length: int | None = None
    caches: tuple[LayerCache, ...] | None = None
    """One per layer; None if unknown."""


class TensorGroup(NamedTuple):
    """The tensors of one role in one layer, or outside the layers."""

    layer_index: int | None
    role: TensorRole
    float_count: int
    """Unquantized elements, which are loaded in the engine's dtype."""
    float_bytes: int
    quantized_bytes: int
    """Quantized values and their scales, which are loaded without conversion."""


@dataclass(frozen=True)
class ModelSize:
    source: str
    dimensions: ModelDimensions
    tensor_groups: tuple[TensorGroup, ...]
    dtype: str
    formats: tuple[str, ...] = ()
    """The checkpoint's quantization formats."""
    shard_alignment: int = 1
    """The width of a rank's matrix shard must be a multiple of this."""
    uses_fp8_cache: bool = False
    needs_remote_code: bool = False
    notes: tuple[str, ...] = ()

    @property
    def checkpoint_bytes(self) -> int:
        return sum(group.float_bytes + group.quantized_bytes for group in self.tensor_groups)


def classify_tensor(
    name: str, shape: Sequence[int], dimensions: ModelDimensions
) -> tuple[int | None, TensorRole]:
    """Return a tensor's layer index and role, given its name in a checkpoint or in transformers."""
    if _TOWER_PATTERN.search(name):
        return None, "tower"
    if not (layer_match := _LAYER_PATTERN.search(name)):
        if len(shape) == 2 and 0 <= shape[0] - dimensions.vocab_size <= _MAX_VOCABULARY_PADDING:
            return None, "head" if re.search("head|out", name) else "embedding"
        return None, "embedding" if "embed_tokens" in name else "small"
    layer_index = int(layer_match[1])
    if ".experts." in name or (len(shape) == 3 and shape[0] == dimensions.expert_count):
        return layer_index, "experts"
    if len(shape) != 2 or _ROUTER_PATTERN.search(name) or name.endswith("A_log"):
        return layer_index, "small"
    if re.search(r"\.(q|kv)_a_proj", name):
        return layer_index, "latent"
    return layer_index, "kv" if re.search(r"\.[kv]_proj\.", name) else "matrix"


def build_float_group(
    layer_index: int | None, role: TensorRole, shape: Sequence[int], dtype_bytes: int
) -> TensorGroup:
    return TensorGroup(layer_index, role, math.prod(shape), math.prod(shape) * dtype_bytes, 0)


def merge_tensor_groups(groups: Iterable[TensorGroup]) -> tuple[TensorGroup, ...]:
    totals: dict[tuple[int | None, TensorRole], TensorGroup] = {}
    for layer_index, role, *sizes in groups:
        total = totals.get((layer_index, role), TensorGroup(layer_index, role, 0, 0, 0))
        totals[layer_index, role] = TensorGroup(layer_index, role, *map(add, total[2:], sizes))
    return tuple(totals.values())
