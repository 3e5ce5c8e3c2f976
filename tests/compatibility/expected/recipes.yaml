find: {concurrency: 4, engine: vllm, gpu: H100, isl: 128, measured: false, model: <project>/model,
  name: example, num_gpus: 1, osl: 32}
show:
  description: An example.
  engine: vllm
  engine_options:
    vllm: {block-size: 32}
  env: {NCCL_DEBUG: INFO}
  llm_api_options:
    cuda_graph_config: {enable_padding: true}
    max_batch_size: 8
  scenario: {gpu: H100, model: <project>/model, target_concurrency: 4, target_isl: 128, target_osl: 32}
show --defaults:
  benchmark:
    api_key_env: RECIPEBENCH_API_KEY
    arrivals: poisson
    burstiness: 1.0
    concurrency: null
    dataset: null
    duration_s: null
    endpoint: completions
    extra_body: {}
    headers: {}
    isl_range: null
    isl_stdev: 0.0
    mix: []
    mode: throughput
    num_requests: null
    osl_range: null
    osl_stdev: 0.0
    prompt_seed: null
    prompts: auto
    rate: null
    repeats: 1
    seed: 0
    server_name: null
    shared_prefix: 0
    slo: null
    timeouts: {case_s: 14400.0, connect_s: 30.0, request_s: 3600.0, stall_s: 600.0, startup_s: 1800.0}
    tokenizer: null
    trace: null
    trace_speed: 1.0
    warmup: null
  buckets: null
  description: An example.
  engine: vllm
  engine_options:
    vllm: {block-size: 32}
  env: {NCCL_DEBUG: INFO}
  evidence: null
  gate:
    metrics: [output_tok_s, tpot_ms_p50, ttft_ms_p50]
    tolerances: {}
  llm_api_options:
    cuda_graph_config: {enable_padding: true}
    max_batch_size: 8
  memory: {multiplier: null, size_gib: null}
  output_check:
    enabled: true
    max_divergence: null
    prompts: []
    reference_name: null
  public_names: []
  scenario: {gpu: H100, model: <project>/model, num_gpus: null, target_concurrency: 4, target_isl: 128,
    target_osl: 32}
