# Large models on vLLM; add --engine trtllm or --engine sglang for another engine.
# None of these recipes has been measured. The Llama models are gated: set HF_TOKEN.
version: 0.0.1
llm_perf_nightly:
  - condition:
      wildcards: {gpu: "h100*"}
      ranges: {gpu_memory: {gte: 80000}}
    tests:
      - llama-8b-h100-1k1k
      - llama-8b-h100-8k1k
      - gpt-oss-20b-h100-1k1k
      - gpt-oss-20b-h100-8k1k

  - condition:
      wildcards: {gpu: "h100*"}
      ranges: {gpu_memory: {gte: 80000}, system_gpu_count: {gte: 2}}
    tests:
      - qwen3-32b-h100-1k1k
      - qwen3-32b-h100-8k1k

  - condition:
      wildcards: {gpu: "h100*"}
      ranges: {gpu_memory: {gte: 80000}, system_gpu_count: {gte: 4}}
    tests:
      - llama-70b-h100-1k1k
      - llama-70b-h100-8k1k

  - condition:
      wildcards: {gpu: "h200*"}
      ranges: {system_gpu_count: {gte: 8}}
    tests:
      - deepseek-r1-h200-1k1k
      - deepseek-r1-h200-8k1k

  - condition:
      terms: {accelerator: hpu}
      wildcards: {gpu: ["*hl-3*", "*gaudi*3*"]}
    tests:
      - llama-8b-gaudi3-1k1k
      - llama-8b-gaudi3-8k1k
