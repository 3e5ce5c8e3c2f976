- case: steady
  causes: []
  differences:
  - {after: 149.598, basis: history, before: 150.908, change: -0.00867705, high: 0.100698, low: -0.107184,
    metric: output_tok_s, verdict: inconclusive}
  - {after: 9.48278, basis: history, before: 9.79441, change: -0.0318178, high: 0.169989, low: -0.198816,
    metric: tpot_ms_p50, verdict: inconclusive}
  - {after: 24.7211, basis: history, before: 23.2665, change: 0.0625185, high: 0.411035, low: -0.199917,
    metric: ttft_ms_p50, verdict: inconclusive}
  reason: <str>
  verdict: inconclusive
- case: accepted
  causes: ['Phase: decode +285% (31.4 -> 121 ms per request). Queue plus prefill did not move. These
      are the client''s times, in which queue and prefill cannot be separated.', 'Engine metrics:
      not reported by the engine.']
  differences:
  - {after: 55.7395, basis: history, before: 147.928, change: -0.623199, high: -0.539254, low: -0.69185,
    metric: output_tok_s, verdict: regressed}
  - {after: 40.4166, basis: history, before: 10.4537, change: 2.86624, high: 3.60893, low: 2.24323,
    metric: tpot_ms_p50, verdict: regressed}
  - {after: 21.4446, basis: history, before: 22.2699, change: -0.037058, high: 0.0757683, low: -0.138051,
    metric: ttft_ms_p50, verdict: unchanged}
  reason: <str>
  verdict: regressed
