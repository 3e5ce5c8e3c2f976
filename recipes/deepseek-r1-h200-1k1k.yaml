description: DeepSeek-R1 in FP8 on eight H200s, with the experts spread over them. Never measured.
scenario:
  model: deepseek-ai/DeepSeek-R1-0528
  gpu: H200
  num_gpus: 8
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
  moe_expert_parallel_size: 8
  cuda_graph_config: {enable_padding: true}
evidence: null
