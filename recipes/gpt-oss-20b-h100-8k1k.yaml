description: gpt-oss-20b with its MXFP4 experts on one H100. Never measured.
scenario:
  model: openai/gpt-oss-20b
  gpu: H100
  num_gpus: 1
  target_isl: 8192
  target_osl: 1024
  target_concurrency: 64
benchmark:
  num_requests: 320
engine: vllm
llm_api_options:
  max_batch_size: 64
  max_num_tokens: 16384
  max_seq_len: 9472
  cuda_graph_config: {enable_padding: true}
evidence: null
