description: Llama 3.1 8B in BF16 on one H100. Never measured.
scenario:
  model: meta-llama/Llama-3.1-8B-Instruct
  gpu: H100
  num_gpus: 1
  target_isl: 1024
  target_osl: 1024
  target_concurrency: 128
benchmark:
  num_requests: 640
engine: vllm
llm_api_options:
  max_batch_size: 128
  max_num_tokens: 8192
  max_seq_len: 2304
  cuda_graph_config: {enable_padding: true}
evidence: null
