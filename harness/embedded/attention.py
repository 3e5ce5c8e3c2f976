"""Attention over the KV cache, in which each request owns one contiguous range of slots.

An `Attention` is created once per step, which computes the indices and masks, and is then called
by every layer. Each subclass defines the memory layout of a layer's cache.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from harness.embedded.batch import BatchBlock, BatchShape, StepInputs
from harness.embedded.config import Architecture
from harness.embedded.scheduler import PAGE_SIZE

AttentionKernel = Callable[[Tensor, Tensor], Tensor]
"""Maps a block's queries [token, head, dim] and a layer's cache to [token, head x dim]."""


class Attention(ABC):
    name: ClassVar[str]
    """The `attention` value in /facts."""

    def __init__(self, arch: Architecture, shape: BatchShape, inputs: StepInputs) -> None:
        self.arch, self.slots = arch, inputs.slots
        self.block_token_counts = [block.row_count * block.width for block in shape]
        row_counts = [block.row_count for block in shape]
        positions = inputs.positions.split(self.block_token_counts)
        start_slots = inputs.start_slots.split(row_counts)
        lengths = inputs.context_lengths.split(row_counts)
        self.block_kernels = list(map(self.build_kernel, shape, positions, start_slots, lengths))

    def __call__(self, queries: Tensor, keys_values: Tensor, cache: Tensor) -> Tensor:
        self.store_kv(keys_values, cache)
        if len(self.block_kernels) == 1:
            return self.block_kernels[0](queries, cache)
        blocks = zip(self.block_kernels, queries.split(self.block_token_counts), strict=True)
        return torch.cat([kernel(block_queries, cache) for kernel, block_queries in blocks])

    @abstractmethod
    def store_kv(self, keys_values: Tensor, cache: Tensor) -> None: ...

    @abstractmethod
    def build_kernel(
        self, block: BatchBlock, positions: Tensor, start_slots: Tensor, lengths: Tensor
    ) -> AttentionKernel: ...


class FlashAttention(Attention):
    """Reads a row's keys in place, up to its length. The cache is [slot, K or V, head, dim]."""

    name = "flash"

    def store_kv(self, keys_values: Tensor, cache: Tensor) -> None:
        cache.flatten(1, 2).index_copy_(0, self.slots, keys_values)

    def build_kernel(
        self, block: BatchBlock, positions: Tensor, start_slots: Tensor, lengths: Tensor
    ) -> AttentionKernel:
        window, device = self.arch.window, start_slots.device
        query_starts = torch.arange(block.row_count + 1, device=device).mul(block.width).int()
        # With `seqused_k`, the kernel uses the key offsets only as starts: they need not ascend.
        key_starts, key_lengths = pad(start_slots, (0, 1)).int(), lengths.int()

        def compute_attention(queries: Tensor, cache: Tensor) -> Tensor:
            output: Tensor = torch.ops.aten._flash_attention_forward(
                queries,
                *cache.unbind(1),
                query_starts,
                key_starts,
                block.width,
                block.context_length,
                dropout_p=0.0,
                is_causal=True,
                return_debug_mask=False,
                window_size_left=window - 1 if window else None,
                window_size_right=0 if window else None,
                seqused_k=key_lengths,
            )[0]
            return output.flatten(1)

        return compute_attention


class PortableAttention(Attention):
    """Supports every device and dtype.

    The cache is [page, K or V, head], followed by [dim, slot] for keys or [slot, dim] for values.
    """

    name = "portable"

    def __init__(self, arch: Architecture, shape: BatchShape, inputs: StepInputs) -> None:
        super().__init__(arch, shape, inputs)
        self.page_indices, self.page_offsets = inputs.slots // PAGE_SIZE, inputs.slots % PAGE_SIZE

    def store_kv(self, keys_values: Tensor, cache: Tensor) -> None:
        for view, update in zip(_get_paged_views(cache), keys_values.chunk(2, dim=1), strict=True):
            view.index_put_((self.page_indices, self.page_offsets), update)

    def build_kernel(
        self, block: BatchBlock, positions: Tensor, start_slots: Tensor, lengths: Tensor
    ) -> AttentionKernel:
        row_count, width, context_length, is_full_prefill = block
        offsets = torch.arange(context_length, device=start_slots.device)
        # A short row repeats its last slot: later slots may contain NaN, which no mask removes.
        slots = start_slots[:, None] + offsets.minimum(lengths[:, None] - 1)
        is_masked = None
        if self.arch.window or not is_full_prefill:
            distance = positions.view(row_count, 1, width, 1) - offsets
            is_masked = (distance < 0) | (distance >= (self.arch.window or context_length))
        if width == 1 and is_masked is not None and start_slots.is_cpu:
            return self._build_cpu_decode_kernel(slots, is_masked.squeeze(1))
        mask = None if is_masked is None else torch.where(is_masked, -torch.inf, 0.0)
        cache_indices = slots // PAGE_SIZE, slots % PAGE_SIZE

        def compute_attention(queries: Tensor, cache: Tensor) -> Tensor:
            q = queries.unflatten(0, (row_count, width))
            q, k, v = (
                x.to(torch.float32, memory_format=torch.contiguous_format).transpose(1, 2)
                for x in (q, *(view[cache_indices] for view in _get_paged_views(cache)))
            )
            output = scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, enable_gqa=True
            )
            return output.transpose(1, 2).to(queries.dtype).reshape(row_count * width, -1)

        return compute_attention

    def _build_cpu_decode_kernel(self, slots: Tensor, is_masked: Tensor) -> AttentionKernel:
        """Decode without copying the cache, several times faster than torch's attention.

        `embedding_bag` sums weighted rows of a table. A page's scores are its key rows weighted by
        the query, and the output is the value rows weighted by the softmax.
        """
        head_count, kv_head_count = self.arch.head_count, self.arch.kv_head_count
        (row_count, context_length), dim = slots.shape, self.arch.head_dim
        kv_head_indices = torch.arange(head_count)[:, None] // (head_count // kv_head_count)
        # A tile is one head's keys or values in one page.
        key_tiles = slots[:, None] // PAGE_SIZE * 2 * kv_head_count + kv_head_indices
        key_rows = (key_tiles[..., ::PAGE_SIZE, None] * dim + torch.arange(dim)).flatten()
        value_tiles = key_tiles + kv_head_count
        value_rows = (value_tiles * PAGE_SIZE + slots[:, None] % PAGE_SIZE).flatten()
        key_bags = torch.arange(0, len(key_rows), dim)
        value_bags = torch.arange(0, len(value_rows), context_length)
        page_count = len(key_bags) // (row_count * head_count)

        def compute_attention(queries: Tensor, cache: Tensor) -> Tensor:
            weights = (queries * dim**-0.5)[:, :, None].expand(-1, -1, page_count, -1).flatten()
            scores = _sum_weighted_rows(cache.view(-1, PAGE_SIZE), key_rows, key_bags, weights)
            scores = scores.view(row_count, head_count, -1)[..., :context_length]
            weights = scores.masked_fill_(is_masked, -torch.inf).softmax(-1).flatten()
            output = _sum_weighted_rows(cache.view(-1, dim), value_rows, value_bags, weights)
            return output.view(row_count, -1)

        return compute_attention


def _get_paged_views(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Return the keys and values of a `PortableAttention` cache as [page, slot, head, dim]."""
    head_count, dim = cache.shape[2:]
    size = len(cache) // PAGE_SIZE, PAGE_SIZE, head_count, dim
    page_stride, head_stride = 2 * head_count * PAGE_SIZE * dim, PAGE_SIZE * dim
    keys = cache.as_strided(size, (page_stride, 1, head_stride, PAGE_SIZE))
    value_offset = cache.storage_offset() + page_stride // 2
    return keys, cache.as_strided(size, (page_stride, dim, head_stride, 1), value_offset)


def _sum_weighted_rows(table: Tensor, rows: Tensor, bag_starts: Tensor, weights: Tensor) -> Tensor:
    return torch.embedding_bag(table, rows, bag_starts, per_sample_weights=weights)[0]


def choose_attention(device: torch.device, dtype: torch.dtype, head_dim: int) -> type[Attention]:
    has_flash = (
        device.type == "cuda"
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )
    supports_model = dtype != torch.float32 and head_dim % 8 == 0 and head_dim <= 256
    return FlashAttention if has_flash and supports_model else PortableAttention
