description: DeepSeek-R1 in FP8 on eight H200s, with the experts spread over them. Never measured.
scenario:
  model: deepseek-ai/DeepSeek-R1-0528
  gpu: H200
  num_gpus: 8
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
  moe_expert_parallel_size: 8
  cuda_graph_config: {enable_padding: true}
evidence: null
