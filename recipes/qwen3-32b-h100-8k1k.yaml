description: Qwen3 32B in BF16 across two H100s. Never measured.
scenario:
  model: Qwen/Qwen3-32B
  gpu: H100
  num_gpus: 2
  target_isl: 8192
  target_osl: 1024
  target_concurrency: 16
benchmark:
  num_requests: 80
engine: vllm
llm_api_options:
  max_batch_size: 16
  max_num_tokens: 16384
  max_seq_len: 9472
  cuda_graph_config: {enable_padding: true}
evidence: null
