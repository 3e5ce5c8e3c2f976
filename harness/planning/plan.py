"""The limits and shapes that an engine is configured with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.planning.engine_flags import PlanInputs

LIMIT_NAMES = ("max_batch_size", "max_num_tokens", "max_seq_len")
GAUDI_BLOCK_SIZE = 128
GaudiBucket = tuple[int, int, int]
"""A bucket on Gaudi: (batch, query tokens, context blocks)."""


class Bucket(NamedTuple):
    batch_size: int
    seq_len: int
    """In a prompt step, the tokens computed for each request; in a decode step, its context."""

    @property
    def token_count(self) -> int:
        return self.batch_size * self.seq_len

    def __str__(self) -> str:
        return f"{self.batch_size} x {self.seq_len}"


def find_smallest_bucket(buckets: Iterable[Bucket], batch_size: int, seq_len: int) -> Bucket | None:
    """Return the bucket that a step of this shape is padded to."""
    candidates = (b for b in buckets if b.batch_size >= batch_size and b.seq_len >= seq_len)
    return min(candidates, key=lambda bucket: (bucket.token_count, bucket.seq_len), default=None)


@dataclass(frozen=True)
class GraphPlan:
    sizes: tuple[int, ...]
    """Ascending, and never empty."""
    uses_padding: bool
    is_explicit: bool
    """False if the sizes only predict what the engine chooses, and are not passed to it."""


@dataclass(frozen=True)
class BucketPlan:
    prompt: tuple[Bucket, ...]
    decode: tuple[Bucket, ...]
    gaudi_prompt_buckets: tuple[GaudiBucket, ...] = ()
    """`prompt` as `GaudiBucket` shapes; empty on other devices."""


class PaddingFractions(NamedTuple):
    """The padding's fraction of the computed tokens; None where the plan has no such shapes."""

    prompt: float | None = None
    decode: float | None = None
    graphs: float | None = None


@dataclass(frozen=True)
class Plan(PlanInputs):
    """`recipe` is the effective recipe: its `llm_api_options` include the flags' values."""

    max_batch_size: int
    """For each rank with attention DP, and for each stage if `limits_each_pipeline_stage`."""
    max_num_tokens: int
    max_seq_len: int
    explicit_limit_names: frozenset[str]
    """The limits that must be passed to the engine, instead of left at its defaults."""
    graphs: GraphPlan | None
    """None if CUDA graphs are off, or the device has none."""
    buckets: BucketPlan | None = None
    notes: tuple[str, ...] = ()
    """Each value that was dropped, changed or is unsafe, with the reason."""
    expected_padding: PaddingFractions = PaddingFractions()  # noqa: RUF009
    coverage_errors: tuple[InputError, ...] = ()
    """An error for each step shape that the workload reaches and the plan does not cover."""

    @property
    def explicit_limits(self) -> dict[str, int]:
        names = self.explicit_limit_names
        return {name: getattr(self, name) for name in LIMIT_NAMES if name in names}

    @property
    def limit_options(self) -> dict[str, int]:
        """The `llm_api_options` that give another workload the same explicit limits."""
        limits = self.explicit_limits
        is_total = not self.capabilities.limits_each_pipeline_stage
        if is_total and self.options.pipeline_parallel_size > 1:
            return {name.replace("max_batch_size", "max_num_seqs"): limits[name] for name in limits}
        return limits

    @property
    def free_memory_fraction(self) -> float | None:
        """The KV cache's fraction of the memory that the weights leave."""
        return self.options.kv_cache_config.free_gpu_memory_fraction

    @property
    def utilization(self) -> float | None:
        """The engine's fraction of the whole device. It excludes `free_memory_fraction`."""
        return self.options.gpu_memory_utilization

    def check_coverage(self) -> None:
        if errors := self.coverage_errors:
            raise InputError(" ".join(map(str, errors)), errors[0].field_path)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as `plan --json` prints it and a result stores it."""
        return {
            "max_batch_size": self.max_batch_size,
            "max_num_tokens": self.max_num_tokens,
            "max_seq_len": self.max_seq_len,
            "imposed": sorted(self.explicit_limit_names),
            "cuda_graph_batch_sizes": self.graphs and list(self.graphs.sizes),
            "cuda_graph_padding": self.graphs and self.graphs.uses_padding,
            "cuda_graphs_imposed": self.graphs and self.graphs.is_explicit,
            "prompt_buckets": [list(b) for b in self.buckets.prompt] if self.buckets else [],
            "decode_buckets": [list(b) for b in self.buckets.decode] if self.buckets else [],
            "expected_padding": {
                name: None if fraction is None else round(max(0.0, fraction), 4)
                for name, fraction in self.expected_padding._asdict().items()
            },
            "uncovered": list(map(str, self.coverage_errors)),
            "notes": list(self.notes),
        }
