cases: [chat-concurrency-1-a88fa5ee, chat-concurrency-1-again-f59054b8]
evidence:
  device: <str>
  engine_version: <str>
  limited_by: <str>
  measured: <str>
  output_tok_s: <float>
  request_s: <float>
  run: <str>
  slo_attainment: <float>
  tpot_ms_p99: <float>
  tried:
  - {concurrency: <int>, met_slo: <bool>}
  ttft_ms_p99: <float>
files: [chat-31e06f7d.yaml]
