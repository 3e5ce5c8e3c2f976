exports/bigger-is-better.json:
- {extra: embedded scripted, name: steady (embedded on NVIDIA H100 80GB HBM3) output_tok_s, unit: tok/s,
  value: 149.598}
- {extra: embedded scripted, name: accepted (embedded on NVIDIA H100 80GB HBM3) output_tok_s, unit: tok/s,
  value: 55.7395}
exports/smaller-is-better.json:
- {extra: embedded scripted, name: steady (embedded on NVIDIA H100 80GB HBM3) tpot_ms_p50, unit: ms,
  value: 9.48278}
- {extra: embedded scripted, name: steady (embedded on NVIDIA H100 80GB HBM3) ttft_ms_p50, unit: ms,
  value: 24.7211}
- {extra: embedded scripted, name: accepted (embedded on NVIDIA H100 80GB HBM3) tpot_ms_p50, unit: ms,
  value: 40.4166}
- {extra: embedded scripted, name: accepted (embedded on NVIDIA H100 80GB HBM3) ttft_ms_p50, unit: ms,
  value: 21.4446}
exports/vllm/accepted-070c160a.json: {backend: openai, burstiness: 1.0, completed: 2, date: 20260306-120121,
  device: NVIDIA H100 80GB HBM3, duration: 0.143525, endpoint_type: openai, engine: embedded, failed: 0,
  label: accepted, max_concurrency: 2, mean_e2el_ms: 142.694, mean_itl_ms: 40.4166, mean_tpot_ms: 40.4166,
  mean_ttft_ms: 21.4446, median_e2el_ms: 142.694, median_itl_ms: 40.5245, median_tpot_ms: 40.4166,
  median_ttft_ms: 21.4446, model_id: /srv/nightly-bench/model, num_prompts: 2, output_throughput: 55.7395,
  p90_e2el_ms: 143.161, p90_itl_ms: 40.7355, p90_tpot_ms: 40.5558, p90_ttft_ms: 21.4935, p99_e2el_ms: 143.266,
  p99_itl_ms: 40.75, p99_tpot_ms: 40.5872, p99_ttft_ms: 21.5045, request_goodput: null, request_rate: inf,
  request_throughput: 13.9349, tokenizer_id: /srv/nightly-bench/model, total_input_tokens: 32, total_output_tokens: 8,
  total_token_throughput: 278.697}
exports/vllm/steady-57e1f047.json: {backend: openai, burstiness: 1.0, completed: 2, date: 20260306-120119,
  device: NVIDIA H100 80GB HBM3, duration: 0.053477, endpoint_type: openai, engine: embedded, failed: 0,
  label: steady, max_concurrency: 2, mean_e2el_ms: 53.1694, mean_itl_ms: 9.48278, mean_tpot_ms: 9.48278,
  mean_ttft_ms: 24.7211, median_e2el_ms: 53.1694, median_itl_ms: 10.783, median_tpot_ms: 9.48278,
  median_ttft_ms: 24.7211, model_id: /srv/nightly-bench/model, num_prompts: 2, output_throughput: 149.598,
  p90_e2el_ms: 53.2146, p90_itl_ms: 10.8356, p90_tpot_ms: 9.48904, p90_ttft_ms: 24.7851, p99_e2el_ms: 53.2248,
  p99_itl_ms: 10.8711, p99_tpot_ms: 9.49045, p99_ttft_ms: 24.7995, request_goodput: null, request_rate: inf,
  request_throughput: 37.3996, tokenizer_id: /srv/nightly-bench/model, total_input_tokens: 32, total_output_tokens: 8,
  total_token_throughput: 747.991}
