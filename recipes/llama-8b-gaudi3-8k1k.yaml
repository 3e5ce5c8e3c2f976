description: Llama 3.1 8B in BF16 on one Gaudi 3. Never measured.
scenario:
  model: meta-llama/Llama-3.1-8B-Instruct
  gpu: Gaudi3
  num_gpus: 1
  target_isl: 8192
  target_osl: 1024
  target_concurrency: 32
benchmark:
  num_requests: 160
engine: vllm
llm_api_options:
  max_batch_size: 32
  max_num_tokens: 8192
  max_seq_len: 9472
buckets: {strategy: fitted, max_count: 24}
evidence: null
