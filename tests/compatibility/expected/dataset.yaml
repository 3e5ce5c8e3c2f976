datasets/example-ebda9da8.jsonl:
- input_ids: [<int>]
  output_tokens: <int>
  task_id: <int>
