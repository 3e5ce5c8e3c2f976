junit:
  classname: list.yml
  name: steady
  properties: [chunk_gap_ms_mean, chunk_gap_ms_p50, chunk_gap_ms_p90, chunk_gap_ms_p95, chunk_gap_ms_p99,
    client_cpu_share, concurrency_max, concurrency_mean, device, duration_s, e2e_ms_mean, e2e_ms_p50,
    e2e_ms_p90, e2e_ms_p95, e2e_ms_p99, engine, engine_version, first_answer_ms_mean, first_answer_ms_p50,
    first_answer_ms_p90, first_answer_ms_p95, first_answer_ms_p99, gpu_tok_s, input_tokens, isl_asked_mean,
    isl_max, isl_mean, isl_min, loop_lag_ms_max, loop_lag_ms_mean, loop_lag_ms_p99, memory_predicted_gib,
    osl_max, osl_mean, osl_min, output_check, output_check_reason, output_tok_s, output_tok_s_change,
    output_tokens, reproduce, request_s, requests_estimated, requests_failed, requests_ok, send_delay_ms_max,
    send_delay_ms_mean, send_delay_ms_p99, series, startup_s, status, total_tok_s, tpot_ms_mean, tpot_ms_p50,
    tpot_ms_p50_change, tpot_ms_p90, tpot_ms_p95, tpot_ms_p99, ttft_ms_mean, ttft_ms_p50, ttft_ms_p50_change,
    ttft_ms_p90, ttft_ms_p95, ttft_ms_p99, user_tok_s, verdict]
  values: {device: NVIDIA H100 80GB HBM3, engine: embedded, engine_version: scripted, output_tokens: '8',
    series: 5467bbc2d3021cf1}
pytest-benchmark:
  extra_info:
    <float>: [chunk_gap_ms_mean, chunk_gap_ms_p50, chunk_gap_ms_p90, chunk_gap_ms_p95, chunk_gap_ms_p99,
      client_cpu_share, concurrency_max, concurrency_mean, duration_s, e2e_ms_mean, e2e_ms_p50, e2e_ms_p90,
      e2e_ms_p95, e2e_ms_p99, first_answer_ms_mean, first_answer_ms_p50, first_answer_ms_p90, first_answer_ms_p95,
      first_answer_ms_p99, gpu_tok_s, input_tokens, isl_asked_mean, isl_max, isl_mean, isl_min, loop_lag_ms_max,
      loop_lag_ms_mean, loop_lag_ms_p99, memory_predicted_gib, osl_max, osl_mean, osl_min, output_tok_s,
      output_tokens, request_s, requests_estimated, requests_failed, requests_ok, send_delay_ms_max,
      send_delay_ms_mean, send_delay_ms_p99, startup_s, total_tok_s, tpot_ms_mean, tpot_ms_p50, tpot_ms_p90,
      tpot_ms_p95, tpot_ms_p99, ttft_ms_mean, ttft_ms_p50, ttft_ms_p90, ttft_ms_p95, ttft_ms_p99,
      user_tok_s]
    <str>: [device, engine]
  fullname: list.yml::steady
  group: null
  name: steady
