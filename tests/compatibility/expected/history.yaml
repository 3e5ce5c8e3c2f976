- {case: accepted, commit: 78becdd96ae2ddb4ca9af827e58442450e55a4d1, device: NVIDIA H100 80GB HBM3,
  engine: embedded, outcome: accepted, run: 20260306-120119-e0c0c6, series: d25a9a7d51a9c6bf, started: '2026-03-06T12:01:21.733832+00:00'}
- {case: accepted, commit: f3a9ef07072056ff4e98e3afe8659b488a5ddf08, device: NVIDIA H100 80GB HBM3,
  engine: embedded, outcome: inconclusive, run: 20260307-120131-758d72, series: d25a9a7d51a9c6bf,
  started: '2026-03-07T12:01:32.785676+00:00'}
