description: A small real model that any laptop or CI runner can serve.
scenario:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  target_isl: 128
  target_osl: 32
  target_concurrency: 8
benchmark:
  num_requests: 24
llm_api_options:
  max_batch_size: 8
  max_num_tokens: 512
  max_seq_len: 512
