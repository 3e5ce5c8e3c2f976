"""The names of `vllm serve`'s flags, without leading dashes."""

from harness.redaction.names import split_names

FLAG_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dcp": "decode-context-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "r": "node-rank",
    "q": "quantization",
    "ac": "attention-config",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "sc": "speculative-config",
    "asc": "api-server-count",
    "O": "optimization-level",
}
COMMON_FLAGS = split_names("""
    additional-config all2all-backend api-key api-server-count async-scheduling attention-backend
    attention-config block-size chat-template compilation-config config-format cpu-offload-gb
    cudagraph-capture-sizes data-parallel-size decode-context-parallel-size
    disable-custom-all-reduce disable-log-requests disable-log-stats distributed-executor-backend
    download-dir enable-auto-tool-choice enable-dbo enable-eplb enable-expert-parallel
    enable-log-requests enable-prefix-caching enforce-eager gpu-memory-utilization hf-overrides
    hf-token host kv-cache-dtype kv-cache-memory-bytes kv-transfer-config language-model-only
    limit-mm-per-prompt long-prefill-token-threshold lora-modules max-cudagraph-capture-size
    max-lora-rank max-loras max-model-len max-num-batched-tokens max-num-seqs mm-encoder-tp-mode
    model num-gpu-blocks-override optimization-level override-generation-config port
    prefill-context-parallel-size scheduling-policy seed served-model-name swap-space
    tool-call-parser uvicorn-log-level
""")
"""Flags that a file of TensorRT-LLM's options does not have."""
SHARED_FLAGS = split_names("""
    dtype enable-chunked-prefill enable-lora generation-config load-format mm-encoder-only
    otlp-traces-endpoint pipeline-parallel-size quantization reasoning-parser revision
    skip-tokenizer-init speculative-config stream-interval tensor-parallel-size tokenizer
    tokenizer-mode tokenizer-revision trust-remote-code
""")
"""Flags that TensorRT-LLM has as options of the same name."""
