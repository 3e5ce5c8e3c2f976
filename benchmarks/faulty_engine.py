"""The embedded engine, with the fault that the variable FAULT names.

    recipebench ab --recipe smollm2-cpu --candidate 'FAULT=skipped_layer python faulty_engine.py'

SIMULATE_FP8=1 is no fault: it adds the rounding noise of FP8 activations.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from harness.embedded import __main__, attention, model, runner
from harness.embedded.config import Architecture


def wrap_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Call `wrapper` instead, with the original function as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def change_architecture(**changes: Any) -> None:
    wrap_attribute(Architecture, "from_config", lambda load, *args: replace(load(*args), **changes))


def skip_layer(fraction: float) -> None:
    """Replace the layer at `fraction` of the depth."""

    def initialize_model(initialize: Callable[..., None], self: Any, *args: Any) -> None:
        initialize(self, *args)
        self.layers[int(fraction * len(self.layers))] = lambda *_: None

    wrap_attribute(model.DecoderModel, "__init__", initialize_model)


def fill_logits(value: float) -> None:
    """Set the logit of token 17, which is "!" in SmolLM2."""
    index = torch.tensor([17])
    wrap_attribute(
        model.DecoderModel, "__call__", lambda run, *args: run(*args).index_fill_(1, index, value)
    )


def sample_constant_token() -> None:
    """The logits stay correct."""
    wrap_attribute(runner, "StepOutput", lambda new, logits, tokens: new(logits, tokens * 0 + 17))


def corrupt_batched_cache(min_row_count: int) -> None:
    """In a decode step of `min_row_count` or more rows, the last row stores the first row's KV."""

    def store_kv(store: Callable[..., None], self: Any, rows: torch.Tensor, cache: Any) -> None:
        if self.is_decode and len(rows) >= min_row_count:
            rows = torch.cat([rows[:-1], rows[:1]])
        store(self, rows, cache)

    def initialize_attention(initialize: Callable[..., None], self: Any, *args: Any) -> None:
        initialize(self, *args)
        self.is_decode = all(block.width == 1 for block in args[1])

    wrap_attribute(attention.Attention, "__init__", initialize_attention)
    for attention_class in (attention.PortableAttention, attention.FlashAttention):
        wrap_attribute(attention_class, "store_kv", store_kv)


def drop_earlier_chunks() -> None:
    """Clear a prompt's KV cache before each chunk but the first."""

    def run_batch(run: Callable[..., Any], self: Any, chunks: list[Any]) -> Any:
        for sequence, begin, _ in chunks:
            if begin and sequence.remaining_prompt_tokens:
                with torch.inference_mode():
                    self.cache[:, sequence.start_slot : sequence.start_slot + begin] = 0
        return run(self, chunks)

    wrap_attribute(runner.ModelRunner, "run_batch", run_batch)


def simulate_fp8_activations() -> None:
    """Round each linear layer's input as an FP8 kernel does, with one scale for each token."""

    def apply_linear(
        apply: Callable[..., torch.Tensor], self: Any, x: torch.Tensor
    ) -> torch.Tensor:
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        is_head = len(self.weight) > 2**15
        return apply(
            self, x if is_head else (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale
        )

    wrap_attribute(model.Linear, "__call__", apply_linear)


FAULTS: dict[str, Callable[[], None]] = {
    "rope_base_10000": lambda: change_architecture(rope_theta=1e4),
    "rope_base_50000": lambda: change_architecture(rope_theta=5e4),
    "rope_base_90000": lambda: change_architecture(rope_theta=9e4),
    "rope_base_1000000": lambda: change_architecture(rope_theta=1e6),
    **{
        f"norm_epsilon_1e-{power}": lambda power=power: change_architecture(rms_norm_eps=10**-power)
        for power in range(1, 7)
    },
    "sliding_window": lambda: change_architecture(window=64),
    "skipped_layer": lambda: skip_layer(0.5),
    "skipped_late_layer": lambda: skip_layer(0.9),
    "constant_logit": lambda: fill_logits(60),
    "nan_logit": lambda: fill_logits(torch.nan),
    "constant_sampler": sample_constant_token,
    "batched_cache": lambda: corrupt_batched_cache(2),
    "large_batch_cache": lambda: corrupt_batched_cache(6),
    "dropped_chunk": drop_earlier_chunks,
}

if __name__ == "__main__":
    if fault := os.environ.get("FAULT"):
        FAULTS[fault]()
    if os.environ.get("SIMULATE_FP8"):
        simulate_fp8_activations()
    __main__.main()
