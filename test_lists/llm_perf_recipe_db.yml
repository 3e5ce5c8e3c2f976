version: 0.0.1
llm_perf_recipe_db:
  - condition:
      terms: {accelerator: cpu}
    tests:
      - smollm2-cpu
      - recipe: smollm2-cpu
        name: smollm2-cpu-latency
        overrides: {mode: latency, num_requests: 6}
      - recipe: smollm2-cpu
        name: smollm2-cpu-varied
        overrides: {isl_stdev: 32, osl_stdev: 8}
      - recipe: smollm2-cpu
        name: smollm2-cpu-bucketed
        overrides:
          isl_stdev: 32
          osl_stdev: 8
          buckets: {strategy: fitted, max_count: 6}

  - condition:
      terms: {accelerator: cuda}
    tests:
      - tinyllama-1b
      - recipe: tinyllama-1b
        name: tinyllama-1b-latency
        overrides: {mode: latency, num_requests: 16}
      - recipe: tinyllama-1b
        matrix:
          isl, osl: [[128, 128], [1536, 128]]
          concurrency: [8, 64]
