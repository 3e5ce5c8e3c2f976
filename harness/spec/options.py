"""`llm_api_options`: the engine configuration, with TensorRT-LLM's or vLLM's option names."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from harness.spec import trtllm_names
from harness.spec.section import (
    MAX_CONCURRENCY,
    Concurrency,
    Count,
    NonNegativeInt,
    PassthroughSection,
    PositiveFraction,
    TokenCount,
)
from harness.spec.synonyms import SYNONYMS, merge_synonyms


class CudaGraphConfig(PassthroughSection):
    passthrough_keys: ClassVar[frozenset[str]] = trtllm_names.CUDA_GRAPH_CONFIG

    batch_sizes: tuple[Concurrency, ...] | None = None
    """Capture exactly these sizes."""
    max_batch_size: NonNegativeInt = Field(0, le=MAX_CONCURRENCY)
    """Capture sizes up to this; 0 means the batch limit."""
    enable_padding: bool = False
    """Pad a batch up to the next captured size."""
    strategy: Literal["fitted"] | None = None
    """`fitted` selects the sizes with the least padding for this workload."""
    max_count: Count = Field(8, le=256)
    """The maximum number of sizes that `fitted` selects."""


class KvCacheConfig(PassthroughSection):
    passthrough_keys: ClassVar[frozenset[str]] = trtllm_names.KV_CACHE_CONFIG

    enable_block_reuse: bool = False
    """Prefix caching."""
    free_gpu_memory_fraction: PositiveFraction | None = None
    """The KV cache's fraction of the memory that is free after the weights are loaded."""
    dtype: str = "auto"
    max_tokens: Count | None = None
    tokens_per_block: Count | None = None


class EngineOptions(PassthroughSection):
    """An option that is None has the engine's default."""

    passthrough_keys: ClassVar[frozenset[str]] = trtllm_names.LLM_ARGS.union(SYNONYMS)

    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count = 1
    moe_expert_parallel_size: Count = 1
    enable_attention_dp: bool = False
    max_batch_size: Concurrency | None = None
    """Maximum requests per step. With pipeline parallelism, each stage has such a batch."""
    max_num_tokens: TokenCount | None = None
    """Maximum tokens per step. Synonym: `max_num_batched_tokens`."""
    max_seq_len: TokenCount | None = None
    """Maximum prompt plus output length. Synonym: `max_model_len`."""
    enable_chunked_prefill: bool | None = None
    dtype: str = "auto"
    quantization: str | None = None
    load_format: str = "auto"
    """`dummy` uses random weights."""
    trust_remote_code: bool = False
    stream_interval: Count | None = None
    disable_overlap_scheduler: bool | None = None
    speculative_config: dict[str, Any] | None = None
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    """null disables CUDA graphs."""

    max_num_seqs: Concurrency | None = None
    """Maximum running requests: `max_batch_size` times `pipeline_parallel_size`."""
    gpu_memory_utilization: PositiveFraction | None = None
    """The fraction of the whole device for weights, activations and the KV cache."""
    num_gpu_blocks_override: Annotated[Count, Field(ge=2)] | None = None
    """The KV cache's size in blocks, one of which vLLM reserves."""
    enable_expert_parallel: bool | None = None
    """Expert parallelism over all tensor-parallel ranks."""
    cudagraph_capture_sizes: tuple[TokenCount, ...] | None = None
    """Graph sizes in tokens, for decode and prefill steps."""
    max_cudagraph_capture_size: TokenCount | None = None
    """The largest graph size, in tokens."""
    kv_cache_free_gpu_memory_fraction: PositiveFraction | None = None
    """An older name of `kv_cache_config.free_gpu_memory_fraction`."""

    @model_validator(mode="before")
    @classmethod
    def _merge_synonyms(cls, data: Any) -> Any:
        return merge_synonyms(data) if isinstance(data, dict) else data

    def dump_configured(self) -> dict[str, Any]:
        """Return only the options that the user set."""
        return self.model_dump(mode="json", exclude_unset=True)
