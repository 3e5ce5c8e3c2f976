--recipe:
  accelerator: cuda
  case: example
  command: <str>
  cuda_graph_batch_sizes: [1, 2, 4, 8]
  cuda_graph_padding: true
  cuda_graphs_imposed: false
  decode_buckets: []
  engine: vllm
  env: {DO_NOT_TRACK: '1', GLOO_SOCKET_IFNAME: lo, HF_HUB_DISABLE_TELEMETRY: '1', NCCL_DEBUG: INFO,
    VLLM_HOST_IP: 127.0.0.1, VLLM_NO_USAGE_STATS: '1'}
  error: null
  expected_padding: {decode: null, graphs: 0.0032, prompt: null}
  files: {}
  imposed: [max_batch_size, max_seq_len]
  max_batch_size: 8
  max_num_tokens: 2048
  max_seq_len: 1024
  notes: <list>
  options:
    benchmark.api_key_env: {origin: default, value: RECIPEBENCH_API_KEY}
    benchmark.arrivals: {origin: default, value: poisson}
    benchmark.burstiness: {origin: default, value: 1.0}
    benchmark.concurrency: {origin: default, value: null}
    benchmark.dataset: {origin: default, value: null}
    benchmark.duration_s: {origin: default, value: null}
    benchmark.endpoint: {origin: default, value: completions}
    benchmark.extra_body:
      origin: default
      value: {}
    benchmark.headers:
      origin: default
      value: {}
    benchmark.isl_range: {origin: default, value: null}
    benchmark.isl_stdev: {origin: default, value: 0.0}
    benchmark.mix:
      origin: default
      value: []
    benchmark.mode: {origin: default, value: throughput}
    benchmark.num_requests: {origin: default, value: null}
    benchmark.osl_range: {origin: default, value: null}
    benchmark.osl_stdev: {origin: default, value: 0.0}
    benchmark.prompt_seed: {origin: default, value: null}
    benchmark.prompts: {origin: default, value: auto}
    benchmark.rate: {origin: default, value: null}
    benchmark.repeats: {origin: default, value: 1}
    benchmark.seed: {origin: flag, value: 1}
    benchmark.server_name: {origin: default, value: null}
    benchmark.shared_prefix: {origin: default, value: 0}
    benchmark.slo: {origin: default, value: null}
    benchmark.timeouts.case_s: {origin: default, value: 14400.0}
    benchmark.timeouts.connect_s: {origin: default, value: 30.0}
    benchmark.timeouts.request_s: {origin: default, value: 3600.0}
    benchmark.timeouts.stall_s: {origin: default, value: 600.0}
    benchmark.timeouts.startup_s: {origin: default, value: 1800.0}
    benchmark.tokenizer: {origin: default, value: null}
    benchmark.trace: {origin: default, value: null}
    benchmark.trace_speed: {origin: default, value: 1.0}
    benchmark.warmup: {origin: default, value: null}
    buckets: {origin: default, value: null}
    engine: {origin: '<project>/recipes/example.yaml:8', value: vllm}
    engine_options.vllm.block-size: {origin: '<project>/recipes/example.yaml:11', value: 32}
    env.NCCL_DEBUG: {origin: '<project>/recipes/example.yaml:9', value: INFO}
    gate.metrics:
      origin: default
      value: [output_tok_s, tpot_ms_p50, ttft_ms_p50]
    gate.tolerances:
      origin: default
      value: {}
    llm_api_options.cuda_graph_config.batch_sizes: {origin: default, value: null}
    llm_api_options.cuda_graph_config.enable_padding: {origin: '<project>/recipes/example.yaml:10',
      value: true}
    llm_api_options.cuda_graph_config.max_batch_size: {origin: default, value: 0}
    llm_api_options.cuda_graph_config.max_count: {origin: default, value: 8}
    llm_api_options.cuda_graph_config.strategy: {origin: default, value: null}
    llm_api_options.cudagraph_capture_sizes: {origin: default, value: null}
    llm_api_options.disable_overlap_scheduler: {origin: default, value: null}
    llm_api_options.dtype: {origin: default, value: auto}
    llm_api_options.enable_attention_dp: {origin: default, value: false}
    llm_api_options.enable_chunked_prefill: {origin: default, value: null}
    llm_api_options.enable_expert_parallel: {origin: default, value: null}
    llm_api_options.gpu_memory_utilization: {origin: default, value: null}
    llm_api_options.kv_cache_config.dtype: {origin: default, value: auto}
    llm_api_options.kv_cache_config.enable_block_reuse: {origin: default, value: false}
    llm_api_options.kv_cache_config.free_gpu_memory_fraction: {origin: default, value: null}
    llm_api_options.kv_cache_config.max_tokens: {origin: default, value: null}
    llm_api_options.kv_cache_config.tokens_per_block: {origin: default, value: null}
    llm_api_options.kv_cache_free_gpu_memory_fraction: {origin: default, value: null}
    llm_api_options.load_format: {origin: default, value: auto}
    llm_api_options.max_batch_size: {origin: '<project>/recipes/example.yaml:10', value: 8}
    llm_api_options.max_cudagraph_capture_size: {origin: default, value: null}
    llm_api_options.max_num_seqs: {origin: default, value: null}
    llm_api_options.max_num_tokens: {origin: default, value: null}
    llm_api_options.max_seq_len: {origin: default, value: null}
    llm_api_options.moe_expert_parallel_size: {origin: default, value: 1}
    llm_api_options.num_gpu_blocks_override: {origin: default, value: null}
    llm_api_options.pipeline_parallel_size: {origin: default, value: 1}
    llm_api_options.quantization: {origin: default, value: null}
    llm_api_options.speculative_config: {origin: default, value: null}
    llm_api_options.stream_interval: {origin: default, value: null}
    llm_api_options.tensor_parallel_size: {origin: default, value: null}
    llm_api_options.trust_remote_code: {origin: default, value: false}
    memory.multiplier: {origin: default, value: null}
    memory.size_gib: {origin: default, value: null}
    output_check.enabled: {origin: default, value: true}
    output_check.max_divergence: {origin: default, value: null}
    output_check.prompts:
      origin: default
      value: []
    output_check.reference_name: {origin: default, value: null}
    public_names:
      origin: default
      value: []
    scenario.gpu: {origin: '<project>/recipes/example.yaml:4', value: H100}
    scenario.model: {origin: '<project>/recipes/example.yaml:3', value: <project>/model}
    scenario.num_gpus: {origin: default, value: null}
    scenario.target_concurrency: {origin: '<project>/recipes/example.yaml:7', value: 4}
    scenario.target_isl: {origin: '<project>/recipes/example.yaml:5', value: 128}
    scenario.target_osl: {origin: '<project>/recipes/example.yaml:6', value: 32}
  prompt_buckets: []
  uncovered: <list>
--test-list:
- accelerator: cuda
  case: trtllm
  command: <str>
  cuda_graph_batch_sizes: [1, 2, 4, 8]
  cuda_graph_padding: true
  cuda_graphs_imposed: false
  decode_buckets: []
  engine: trtllm
  env: {DO_NOT_TRACK: '1', HF_HUB_DISABLE_TELEMETRY: '1', NCCL_DEBUG: INFO, TRTLLM_NO_USAGE_STATS: '1'}
  error: null
  expected_padding: {decode: null, graphs: 0.0032, prompt: null}
  files: {llm_api_options.yaml: <str>}
  imposed: [max_batch_size, max_seq_len]
  max_batch_size: 8
  max_num_tokens: 8192
  max_seq_len: 1024
  notes: <list>
  prompt_buckets: []
  uncovered: <list>
- accelerator: cuda
  case: buckets
  command: <str>
  cuda_graph_batch_sizes: [4]
  cuda_graph_padding: true
  cuda_graphs_imposed: true
  decode_buckets:
  - [4, 130]
  - [4, 160]
  engine: embedded
  env: {DO_NOT_TRACK: '1', HF_HUB_DISABLE_TELEMETRY: '1', NCCL_DEBUG: INFO}
  error: null
  expected_padding: {decode: 0.1553, graphs: null, prompt: 0.2782}
  files: {engine.json: <str>}
  imposed: [max_batch_size, max_num_tokens, max_seq_len]
  max_batch_size: 8
  max_num_tokens: 2048
  max_seq_len: 1024
  notes: <list>
  prompt_buckets:
  - [1, 71]
  - [1, 128]
  uncovered: <list>
- accelerator: cuda
  case: refused
  command: <str>
  cuda_graph_batch_sizes: [1, 2, 4, 8]
  cuda_graph_padding: true
  cuda_graphs_imposed: false
  decode_buckets: []
  engine: vllm
  env: {DO_NOT_TRACK: '1', GLOO_SOCKET_IFNAME: lo, HF_HUB_DISABLE_TELEMETRY: '1', NCCL_DEBUG: INFO,
    VLLM_HOST_IP: 127.0.0.1, VLLM_NO_USAGE_STATS: '1'}
  error: null
  expected_padding: {decode: null, graphs: 0.0032, prompt: null}
  files: {}
  imposed: [max_batch_size, max_seq_len]
  max_batch_size: 8
  max_num_tokens: 2048
  max_seq_len: 16
  notes: <list>
  prompt_buckets: []
  uncovered: <list>
