engines.jsonl:
  load:
    capacity_gib: <float>
    capacity_source: <str>
    devices: [<str>]
    engine: <str>
    event: <str>
    measured_gib: <float>
    model: <str>
    predicted_gib: <float>
    predicted_source: <str>
    reason: <str>
    time: <str>
  unload:
    capacity_gib: <float>
    capacity_source: <str>
    devices: [<str>]
    engine: <str>
    event: <str>
    measured_gib: <float>
    model: <str>
    predicted_gib: <float>
    predicted_source: <str>
    reason: <str>
    time: <str>
files: [.lock, cases/chat-31e06f7d/engine.log, cases/chat-31e06f7d/requests.parquet, cases/chat-31e06f7d/result.json,
  cases/chat-31e06f7d/telemetry.parquet, engines.jsonl, exports/bigger-is-better.json, exports/smaller-is-better.json,
  exports/vllm/chat-31e06f7d.json, index-1.msgpack, report.html, report.md, run.json, state.json,
  summary.csv]
requests.parquet: {asked_input_tokens: int64, asked_output_tokens: int64, cached_tokens: int64, chunks: int64,
  due_s: double, e2e_ms: double, ended_s: double, error: string, first_answer_ms: double, first_answer_s: double,
  first_token_s: double, hit_length: bool, input_estimated: bool, input_tokens: int64, last_token_s: double,
  ok: bool, output_estimated: bool, output_tokens: int64, ready_s: double, request: int64, resent: bool,
  round: int64, scheduled_e2e_ms: double, scheduled_ttft_ms: double, send_delay_ms: double, sent_s: double,
  shared_tokens: int64, tpot_ms: double, ttft_ms: double, wait_ms: double}
result.json:
  acceptance: null
  bisection: null
  case: chat
  changes: <list>
  comparison: null
  coverage_key: ''
  device: NVIDIA H100 80GB HBM3
  engine: embedded
  engine_info:
    command: <str>
    commit: null
    facts: {}
    version: scripted
  experiment: false
  failed: false
  figures:
    <float>: [chunk_gap_ms_mean, chunk_gap_ms_p50, chunk_gap_ms_p90, chunk_gap_ms_p95, chunk_gap_ms_p99,
      client_cpu_share, concurrency_max, concurrency_mean, duration_s, e2e_ms_mean, e2e_ms_mean_ci95,
      e2e_ms_p50, e2e_ms_p50_ci95, e2e_ms_p90, e2e_ms_p95, e2e_ms_p99, first_answer_ms_mean, first_answer_ms_p50,
      first_answer_ms_p90, first_answer_ms_p95, first_answer_ms_p99, goodput_request_s, gpu_memory_clock_mhz,
      gpu_memory_peak_gib, gpu_power_w, gpu_sm_clock_mhz, gpu_temperature_max_c, gpu_throttled_share,
      gpu_tok_s, gpu_utilization, input_tokens, isl_asked_mean, isl_max, isl_mean, isl_min, joules_per_token,
      loop_lag_ms_max, loop_lag_ms_mean, loop_lag_ms_p99, memory_measured_gib, memory_predicted_gib,
      osl_max, osl_mean, osl_min, output_tok_s, output_tok_s_ci95, output_tokens, request_s, request_s_ci95,
      requests_estimated, requests_failed, requests_ok, send_delay_ms_max, send_delay_ms_mean, send_delay_ms_p99,
      slo_attainment, startup_s, total_tok_s, total_tok_s_ci95, tpot_ms_mean, tpot_ms_mean_ci95, tpot_ms_p50,
      tpot_ms_p50_ci95, tpot_ms_p90, tpot_ms_p95, tpot_ms_p99, ttft_ms_mean, ttft_ms_mean_ci95, ttft_ms_p50,
      ttft_ms_p50_ci95, ttft_ms_p90, ttft_ms_p95, ttft_ms_p99, user_tok_s]
  findings:
  - {baseline: null, change: null, drift: false, interval: null, metric: output_tok_s, noise: null,
    threshold: null, value: <float>, verdict: not_compared}
  - {baseline: null, change: null, drift: false, interval: null, metric: tpot_ms_p50, noise: null,
    threshold: null, value: <float>, verdict: not_compared}
  - {baseline: null, change: null, drift: false, interval: null, metric: ttft_ms_p50, noise: null,
    threshold: null, value: <float>, verdict: not_compared}
  format: 1
  machine:
    cpu: <str>
    cpu_count: <int>
    devices:
    - {compute_capability: 9.0, id: GPU-0, index: 0, kind: cuda, memory_bytes: <int>, name: NVIDIA
        H100 80GB HBM3}
    driver: '570.86'
    hostname: <str>
    memory_bytes: <int>
  notes: <list>
  output_check:
    differences: []
    divergence: null
    duration_s: <float>
    outputs: {}
    reason: <str>
    reference:
      bridge-3f29a924:
        source: <str>
        text: <str>
        tokens:
        - text: <str>
          top: {' a': <float>, ' b': <float>}
      logbook-318e3ffc:
        source: <str>
        text: <str>
        tokens:
        - text: <str>
          top: {' a': <float>, ' b': <float>}
      weekdays-2dafbe2d:
        source: <str>
        text: <str>
        tokens:
        - text: <str>
          top: {' a': <float>, ' b': <float>}
    reference_key: f7d405f7f40572d4
    status: not_checked
  plan:
    cuda_graph_batch_sizes: [1, 2, 4, 8, 16, 24, 32]
    cuda_graph_padding: true
    cuda_graphs_imposed: true
    decode_buckets: []
    expected_padding: {decode: null, graphs: 0.0, prompt: null}
    imposed: [max_batch_size, max_num_tokens, max_seq_len]
    max_batch_size: 32
    max_num_tokens: 2048
    max_seq_len: 1024
    notes: <list>
    prompt_buckets: []
    uncovered: <list>
  prompt_seed: null
  reason: <str>
  recipe:
    benchmark:
      api_key_env: RECIPEBENCH_API_KEY
      arrivals: poisson
      burstiness: 1.0
      concurrency: 2
      dataset: null
      duration_s: null
      endpoint: completions
      extra_body: {}
      headers: {}
      isl_range: null
      isl_stdev: 0.0
      mix: []
      mode: throughput
      num_requests: 2
      osl_range: null
      osl_stdev: 0.0
      prompt_seed: null
      prompts: auto
      rate: null
      repeats: 3
      seed: 0
      server_name: null
      shared_prefix: 0
      slo: {attainment: 0.99, e2e_ms: 60000.0, tpot_ms: null, ttft_ms: null}
      timeouts: {case_s: 14400.0, connect_s: 30.0, request_s: 3600.0, stall_s: 600.0, startup_s: 1800.0}
      tokenizer: null
      trace: null
      trace_speed: 1.0
      warmup: 0
    buckets: null
    description: <str>
    engine: embedded
    engine_options: {}
    env: {SCRIPTED_TPOT_MS: '400', SCRIPTED_TTFT_MS: '200'}
    evidence: null
    gate:
      metrics: [output_tok_s, tpot_ms_p50, ttft_ms_p50]
      tolerances: {}
    llm_api_options: {}
    memory: {multiplier: null, size_gib: null}
    output_check:
      enabled: true
      max_divergence: null
      prompts: []
      reference_name: null
    public_names: []
    scenario: {gpu: null, model: <str>, num_gpus: null, target_concurrency: null, target_isl: 16,
      target_osl: 4}
  reproduce: <str>
  rounds:
  - <float>: [chunk_gap_ms_mean, chunk_gap_ms_p50, chunk_gap_ms_p90, chunk_gap_ms_p95, chunk_gap_ms_p99,
      client_cpu_share, concurrency_max, concurrency_mean, duration_s, e2e_ms_mean, e2e_ms_p50, e2e_ms_p90,
      e2e_ms_p95, e2e_ms_p99, first_answer_ms_mean, first_answer_ms_p50, first_answer_ms_p90, first_answer_ms_p95,
      first_answer_ms_p99, goodput_request_s, gpu_tok_s, input_tokens, isl_asked_mean, isl_max, isl_mean,
      isl_min, loop_lag_ms_max, loop_lag_ms_mean, loop_lag_ms_p99, osl_max, osl_mean, osl_min, output_tok_s,
      output_tokens, request_s, requests_estimated, requests_failed, requests_ok, send_delay_ms_max,
      send_delay_ms_mean, send_delay_ms_p99, slo_attainment, total_tok_s, tpot_ms_mean, tpot_ms_p50,
      tpot_ms_p90, tpot_ms_p95, tpot_ms_p99, ttft_ms_mean, ttft_ms_p50, ttft_ms_p90, ttft_ms_p95,
      ttft_ms_p99, user_tok_s]
  series: 65ba216bdc00c509
  server: null
  setup: a9a715cd1d573e05
  shared_node: false
  started: <str>
  status: ok
  verdict: not_compared
  waived: false
  workload: cc6bb22e902246e5
run.json: {branch: null, command: <str>, commit: null, default_branch: null, format: 1, gated: true,
  id: <str>, modified: false, started: <str>, version: <str>}
telemetry.parquet: {device: string, memory_clock_mhz: double, memory_gib: double, power_w: double,
  sm_clock_mhz: double, temperature_c: double, throttle: string, time_s: double, utilization: double}
