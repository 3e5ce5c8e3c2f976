# What each recipe becomes on each engine. Before changing an entry, give the new one to the
# engine's own parser: docs/engines.md lists the versions that accepted these.
recipes:
  plain: {}
  tuned:
    options:
      tensor_parallel_size: 2
      pipeline_parallel_size: 2
      max_batch_size: 16
      max_num_tokens: 4096
      max_seq_len: 2048
      enable_chunked_prefill: true
      dtype: bfloat16
      load_format: dummy
      trust_remote_code: true
      stream_interval: 10
      disable_overlap_scheduler: true
      kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.8, max_tokens: 65536, tokens_per_block: 32}
      cuda_graph_config:
        batch_sizes: [1, 2, 4, 8, 16]
        enable_padding: false
  experts:
    options:
      tensor_parallel_size: 4
      moe_expert_parallel_size: 4
      enable_attention_dp: true
      max_batch_size: 8
      max_num_tokens: 2048
      moe_config: {backend: CUTLASS}
      cuda_graph_config: {enable_padding: true}
  eager:
    options:
      enable_chunked_prefill: false
      max_num_tokens: 1024
      kv_cache_config: {enable_block_reuse: true}
      cuda_graph_config: null
  quantized:
    options: {quantization: fp8}
  small:
    options: {max_batch_size: 8, max_num_tokens: 512, dtype: float16, cuda_graph_config: null}
  buckets:
    options:
      max_batch_size: 8
      max_num_tokens: 1024
      kv_cache_config: {dtype: fp8}
    benchmark:
      isl_range: [100, 512]
    buckets: {max_count: 3}
launches:
- recipe: plain
  engine: vllm
  accelerator: cuda
  version: null
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --max-model-len 1024 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: tuned
  engine: vllm
  accelerator: cuda
  version: 0.26.0
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --tensor-parallel-size 2 --pipeline-parallel-size 2 --max-num-seqs 32 --max-num-batched-tokens
    4096 --max-model-len 2048 --enable-chunked-prefill --dtype bfloat16 --load-format dummy
    --trust-remote-code --stream-interval 10 --no-async-scheduling --gpu-memory-utilization
    0.8 --kv-cache-dtype fp8 --num-gpu-blocks-override 2049 --block-size 32
    --cudagraph-capture-sizes 1 2 4 8 16 24 32 40 48 56 64 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: experts
  engine: vllm
  accelerator: cuda
  version: null
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --data-parallel-size 4 --enable-expert-parallel --max-num-seqs 8 --max-num-batched-tokens
    2048 --max-model-len 1024 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: eager
  engine: vllm
  accelerator: cuda
  version: null
  command: vllm serve org/model --enable-prefix-caching --enable-prompt-tokens-details --max-num-batched-tokens
    1024 --no-enable-chunked-prefill --max-model-len 1024 --enforce-eager --host 127.0.0.1
    --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: quantized
  engine: vllm
  accelerator: cuda
  version: null
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --quantization fp8 --max-model-len 1024 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: small
  engine: vllm
  accelerator: null
  version: null
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --max-num-seqs 8 --max-num-batched-tokens 512 --dtype float16 --max-model-len 1024 --enforce-eager
    --kv-cache-memory-bytes 4294967296 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
- recipe: buckets
  engine: vllm
  accelerator: hpu
  version: null
  command: vllm serve org/model --no-enable-prefix-caching --enable-prompt-tokens-details
    --max-num-seqs 8 --max-num-batched-tokens 1024 --kv-cache-dtype fp8_inc --max-model-len
    1024 --block-size 128 --host 127.0.0.1 --port <port>
  env:
    VLLM_NO_USAGE_STATS: '1'
    VLLM_HOST_IP: 127.0.0.1
    GLOO_SOCKET_IFNAME: lo
    VLLM_BUCKETING_FROM_FILE: <folder>/buckets.txt
    VLLM_PROMPT_BS_BUCKET_MAX: '1'
    VLLM_CONTIGUOUS_PA: 'false'
  files:
    buckets.txt: |
      (1, 256, 0)
      (1, 256, 3)
      (1, 256, 5)
      (1, 384, 0)
      (1, 384, 2)
      (1, 384, 3)
      (1, 512, 0)
      (1, 512, 1)
      (1, 512, 2)
      (1, 640, 0)
      (1, 640, 1)
      (4, 1, 20)
      (8, 1, 32)
      (8, 1, 40)
- recipe: plain
  engine: sglang
  accelerator: cuda
  version: 0.5.5
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --context-length 1024 --host 127.0.0.1 --port <port>
- recipe: tuned
  engine: sglang
  accelerator: cuda
  version: 0.5.5
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --tp-size 2 --pp-size 2 --max-running-requests 32 --chunked-prefill-size
    4096 --max-prefill-tokens 4096 --context-length 2048 --dtype bfloat16 --load-format dummy
    --trust-remote-code --stream-interval 10 --disable-overlap-schedule --mem-fraction-static
    0.8 --kv-cache-dtype fp8_e4m3 --max-total-tokens 65536 --page-size 32 --disable-cuda-graph-padding
    --cuda-graph-bs 1 2 4 8 16 --host 127.0.0.1 --port <port>
- recipe: experts
  engine: sglang
  accelerator: cuda
  version: 0.5.5
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --tp-size 4 --ep-size 4 --enable-dp-attention --dp-size 4 --max-running-requests
    32 --chunked-prefill-size 8192 --max-prefill-tokens 2048 --context-length 1024 --host
    127.0.0.1 --port <port>
- recipe: eager
  engine: sglang
  accelerator: cuda
  version: 0.5.5
  command: sglang serve --model-path org/model --enable-cache-report --enable-metrics --chunked-prefill-size
    -1 --max-prefill-tokens 1024 --max-running-requests 1024 --context-length 1024 --disable-cuda-graph
    --host 127.0.0.1 --port <port>
- recipe: plain
  engine: sglang
  accelerator: cuda
  version: 1.0.1
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --context-length 1024 --host 127.0.0.1 --port <port>
- recipe: tuned
  engine: sglang
  accelerator: cuda
  version: 1.0.1
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --tp-size 2 --pp-size 2 --max-running-requests 32 --chunked-prefill-size
    4096 --max-prefill-tokens 4096 --context-length 2048 --dtype bfloat16 --load-format dummy
    --trust-remote-code --stream-interval 10 --disable-overlap-schedule --mem-fraction-static
    0.8 --kv-cache-dtype fp8_e4m3 --max-total-tokens 65536 --page-size 32 --disable-cuda-graph-padding
    --cuda-graph-bs-decode 1 2 4 8 16 --host 127.0.0.1 --port <port>
- recipe: experts
  engine: sglang
  accelerator: cuda
  version: 1.0.1
  command: sglang serve --model-path org/model --disable-radix-cache --enable-cache-report
    --enable-metrics --tp-size 4 --ep-size 4 --attn-dp-size 4 --max-running-requests 32 --chunked-prefill-size
    8192 --max-prefill-tokens 2048 --context-length 1024 --host 127.0.0.1 --port <port>
- recipe: eager
  engine: sglang
  accelerator: cuda
  version: 1.0.1
  command: sglang serve --model-path org/model --enable-cache-report --enable-metrics --chunked-prefill-size
    -1 --max-prefill-tokens 1024 --max-running-requests 1024 --context-length 1024 --disable-decode-cuda-graph
    --disable-prefill-cuda-graph --host 127.0.0.1 --port <port>
- recipe: plain
  engine: trtllm
  accelerator: cuda
  version: null
  command: trtllm-serve org/model --extra_llm_api_options <folder>/llm_api_options.yaml --host
    127.0.0.1 --port <port>
  env:
    TRTLLM_NO_USAGE_STATS: '1'
  files:
    llm_api_options.yaml: |
      kv_cache_config:
        enable_block_reuse: false
      max_seq_len: 1024
      tensor_parallel_size: 1
- recipe: tuned
  engine: trtllm
  accelerator: cuda
  version: null
  command: trtllm-serve org/model --extra_llm_api_options <folder>/llm_api_options.yaml --host
    127.0.0.1 --port <port>
  env:
    TRTLLM_NO_USAGE_STATS: '1'
  files:
    llm_api_options.yaml: |
      cuda_graph_config:
        batch_sizes:
        - 1
        - 2
        - 4
        - 8
        - 16
        enable_padding: false
      disable_overlap_scheduler: true
      dtype: bfloat16
      enable_chunked_prefill: true
      kv_cache_config:
        dtype: fp8
        enable_block_reuse: false
        free_gpu_memory_fraction: 0.8
        max_tokens: 65536
        tokens_per_block: 32
      load_format: dummy
      max_batch_size: 16
      max_num_tokens: 4096
      max_seq_len: 2048
      pipeline_parallel_size: 2
      stream_interval: 10
      tensor_parallel_size: 2
      trust_remote_code: true
- recipe: experts
  engine: trtllm
  accelerator: cuda
  version: null
  command: trtllm-serve org/model --extra_llm_api_options <folder>/llm_api_options.yaml --host
    127.0.0.1 --port <port>
  env:
    TRTLLM_NO_USAGE_STATS: '1'
  files:
    llm_api_options.yaml: |
      cuda_graph_config:
        enable_padding: true
      enable_attention_dp: true
      kv_cache_config:
        enable_block_reuse: false
      max_batch_size: 8
      max_num_tokens: 2048
      max_seq_len: 1024
      moe_config:
        backend: CUTLASS
      moe_expert_parallel_size: 4
      tensor_parallel_size: 4
- recipe: eager
  engine: trtllm
  accelerator: cuda
  version: null
  command: trtllm-serve org/model --extra_llm_api_options <folder>/llm_api_options.yaml --host
    127.0.0.1 --port <port>
  env:
    TRTLLM_NO_USAGE_STATS: '1'
  files:
    llm_api_options.yaml: |
      cuda_graph_config: null
      enable_chunked_prefill: false
      kv_cache_config:
        enable_block_reuse: true
      max_batch_size: 1024
      max_num_tokens: 1024
      max_seq_len: 1024
      tensor_parallel_size: 1
- recipe: plain
  engine: llamacpp
  accelerator: cuda
  version: null
  command: llama-server --model /cache/recipebench/gguf/model-c87c0c64d2fb-auto.gguf --alias
    org/model --parallel 8 --ctx-size 8192 --fit off --n-gpu-layers all --device CUDA0 --no-cache-prompt
    --cache-ram 0 --metrics --no-webui --offline --host 127.0.0.1 --port <port>
- recipe: small
  engine: llamacpp
  accelerator: null
  version: null
  command: llama-server --model /cache/recipebench/gguf/model-c87c0c64d2fb-float16.gguf --alias
    org/model --parallel 8 --ctx-size 8192 --fit off --n-gpu-layers 0 --device none --no-cache-prompt
    --cache-ram 0 --metrics --no-webui --offline --batch-size 512 --ubatch-size 512 --host
    127.0.0.1 --port <port>
- recipe: small
  engine: transformers
  accelerator: null
  version: 5.27.1
  command: transformers serve org/model --continuous-batching --device cpu --cb-max-batch-tokens
    512 --dtype float16 --max-model-len 1024 --no-cb-use-cuda-graph --cb-block-size 256 --cb-num-blocks
    41 --host 127.0.0.1 --port <port>
- recipe: small
  engine: transformers
  accelerator: cuda
  version: 5.17.0
  command: transformers serve org/model --continuous-batching --device cuda --cb-max-batch-tokens
    512 --dtype float16 --no-cb-use-cuda-graph --host 127.0.0.1 --port <port>
