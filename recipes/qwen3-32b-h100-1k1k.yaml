description: Qwen3 32B in BF16 across two H100s. Never measured.
scenario:
  model: Qwen/Qwen3-32B
  gpu: H100
  num_gpus: 2
  target_isl: 1024
  target_osl: 1024
  target_concurrency: 64
benchmark:
  num_requests: 320
engine: vllm
llm_api_options:
  max_batch_size: 64
  max_num_tokens: 8192
  max_seq_len: 2304
  cuda_graph_config: {enable_padding: true}
evidence: null
