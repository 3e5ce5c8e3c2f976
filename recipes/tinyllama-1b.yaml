description: A first check of any GPU with 8 GiB or more.
scenario:
  model: tinyllama
  num_gpus: 1
  target_isl: 1024
  target_osl: 256
  target_concurrency: 32
benchmark:
  num_requests: 128
llm_api_options:
  max_batch_size: 64
  max_num_tokens: 4096
  cuda_graph_config: {enable_padding: true}
