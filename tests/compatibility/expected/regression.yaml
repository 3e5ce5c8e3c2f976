accepted/steady-5467bbc2.yaml:
  case: steady
  device: NVIDIA H100 80GB HBM3
  engine: embedded
  levels:
    output_tok_s: {now: <float>, was: <float>}
    tpot_ms_p50: {now: <float>, was: <float>}
    ttft_ms_p50: {now: <float>, was: <float>}
  reason: <str>
  run: <str>
  series: 5467bbc2d3021cf1
  started: <str>
changes: [<str>]
finding:
  <NoneType>: [interval]
  <bool>: [drift]
  <float>: [baseline, change, noise, threshold, value]
  <str>: [metric, verdict]
