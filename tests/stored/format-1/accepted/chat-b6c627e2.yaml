# Written by `recipebench history accept`. Commit it; delete it to take it back.
case: chat
engine: vllm
device: NVIDIA H100
reason: Made-up figures, kept to test the format.
levels:
  output_tok_s:
    was: 1000.0
    now: 800.0
  tpot_ms_p50:
    was: 4.0
    now: 5.0
  ttft_ms_p50:
    was: 50.0
    now: 62.5
commit: c7
run: night-7
started: '2026-03-08T00:00:00Z'
series: b6c627e2c13a0d3b
