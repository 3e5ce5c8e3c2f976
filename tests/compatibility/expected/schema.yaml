list: [name, recipe, version]
list.condition: [terms, wildcards]
list.condition.ranges: [gt, gte, lt, lte]
list.matrix: [api_key_env, arrivals, benchmark, buckets, burstiness, concurrency, dataset, description,
  duration_s, endpoint, engine, engine_options, env, evidence, extra_body, gate, gpu, headers, isl,
  isl_range, isl_stdev, llm_api_options, memory, mix, mode, model, num_gpus, num_requests, osl, osl_range,
  osl_stdev, output_check, prompt_seed, prompts, public_names, rate, repeats, scenario, seed, server_name,
  shared_prefix, slo, timeouts, tokenizer, trace, trace_speed, warmup]
list.overrides: [api_key_env, arrivals, benchmark, buckets, burstiness, concurrency, dataset, description,
  duration_s, endpoint, engine, engine_options, env, evidence, extra_body, gate, gpu, headers, isl,
  isl_range, isl_stdev, llm_api_options, memory, mix, mode, model, num_gpus, num_requests, osl, osl_range,
  osl_stdev, output_check, prompt_seed, prompts, public_names, rate, repeats, scenario, seed, server_name,
  shared_prefix, slo, timeouts, tokenizer, trace, trace_speed, warmup]
list.tests: [name, recipe]
list.tests.matrix: [api_key_env, arrivals, benchmark, buckets, burstiness, concurrency, dataset, description,
  duration_s, endpoint, engine, engine_options, env, evidence, extra_body, gate, gpu, headers, isl,
  isl_range, isl_stdev, llm_api_options, memory, mix, mode, model, num_gpus, num_requests, osl, osl_range,
  osl_stdev, output_check, prompt_seed, prompts, public_names, rate, repeats, scenario, seed, server_name,
  shared_prefix, slo, timeouts, tokenizer, trace, trace_speed, warmup]
list.tests.overrides: [api_key_env, arrivals, benchmark, buckets, burstiness, concurrency, dataset,
  description, duration_s, endpoint, engine, engine_options, env, evidence, extra_body, gate, gpu,
  headers, isl, isl_range, isl_stdev, llm_api_options, memory, mix, mode, model, num_gpus, num_requests,
  osl, osl_range, osl_stdev, output_check, prompt_seed, prompts, public_names, rate, repeats, scenario,
  seed, server_name, shared_prefix, slo, timeouts, tokenizer, trace, trace_speed, warmup]
recipe: [description, engine, engine_options, env, evidence, public_names]
recipe.benchmark: [api_key_env, arrivals, burstiness, concurrency, dataset, duration_s, endpoint,
  extra_body, headers, isl_range, isl_stdev, mode, num_requests, osl_range, osl_stdev, prompt_seed,
  prompts, rate, repeats, seed, server_name, shared_prefix, tokenizer, trace, trace_speed, warmup]
recipe.benchmark.mix: [isl, osl, weight]
recipe.benchmark.slo: [attainment, e2e_ms, tpot_ms, ttft_ms]
recipe.benchmark.timeouts: [case_s, connect_s, request_s, stall_s, startup_s]
recipe.buckets: [max_count, strategy]
recipe.buckets.decode: [batch, seq]
recipe.buckets.prompt: [batch, seq]
recipe.gate: [metrics, tolerances]
recipe.llm_api_options: [allreduce_strategy, async_scheduling, attention_dp_config, attn_backend,
  auto_parallel, auto_parallel_world_size, backend, batch_wait_max_tokens_ratio, batch_wait_timeout_iters,
  batch_wait_timeout_ms, batched_logits_processor, batching_type, block_size, build_config, cache_transceiver_config,
  calib_config, checkpoint_format, checkpoint_io_policy, checkpoint_loader, context_parallel_size,
  cp_config, cudagraph_capture_sizes, custom_tokenizer, data_parallel_size, decoding_config, disable_flashinfer_sampling,
  disable_mm_encoder, disable_overlap_scheduler, dtype, dwdp_config, embedding_parallel_mode, enable_attention_dp,
  enable_autotuner, enable_build_cache, enable_chunked_prefill, enable_early_first_token_response,
  enable_encoder_decoder_mixed_cuda_graph, enable_energy_metrics, enable_expert_parallel, enable_in_graph_sampling,
  enable_iter_perf_stats, enable_iter_req_stats, enable_layerwise_nvtx_marker, enable_lm_head_tp_in_adp,
  enable_lora, enable_low_latency_host_dispatch, enable_min_latency, enable_mixed_sampler, enable_mla_skip_correction,
  enable_prefix_caching, enable_prompt_adapter, enable_resource_governor, enable_sleep, enable_speculative_beam_history_d2h,
  enable_tqdm, enable_trtllm_sampler, encode_only, encoder_cuda_graph_config, encoder_max_batch_size,
  encoder_max_num_tokens, enforce_eager, env_overrides, extended_runtime_perf_knob_config, fail_fast_on_attention_window_too_large,
  fast_build, force_dynamic_quantization, garbage_collection_gen0_threshold, gather_generation_logits,
  generation_config, gms_config, gpu_memory_utilization, gpus_per_node, guided_decoding_backend, iter_stats_max_iterations,
  kv_cache_compression_config, kv_cache_dtype, kv_cache_free_gpu_memory_fraction, kv_connector_config,
  layer_wise_benchmarks_config, load_format, lora_config, max_batch_size, max_beam_width, max_cudagraph_capture_size,
  max_input_len, max_model_len, max_num_batched_tokens, max_num_seqs, max_num_tokens, max_prompt_adapter_token,
  max_seq_len, max_stats_len, mla_skip_correction_threshold, mm_encoder_only, model, model_kwargs,
  moe_cluster_parallel_size, moe_config, moe_expert_parallel_size, moe_tensor_parallel_size, mpi_session,
  multimodal_config, mx_config, normalize_log_probs, num_gpu_blocks_override, num_postprocess_workers,
  num_serve_frontends, nvfp4_gemm_config, orchestrator_type, otlp_traces_endpoint, peft_cache_config,
  perf_metrics_max_requests, pipeline_parallel_size, postprocess_tokenizer_dir, pp_partition, prefill_capture_num_tokens,
  prefill_cuda_graph_backend, print_iter_log, prometheus_metrics_config, quant_config, quantization,
  ray_placement_config, ray_worker_extension_cls, ray_worker_nsight_options, reasoning_parser, reorder_policy_config,
  request_stats_max_iterations, return_perf_metrics, revision, sampler_force_async_worker, sampler_type,
  scheduler_config, skip_tokenizer_init, sleep_config, sparse_attention_config, speculative_config,
  stream_interval, telemetry_config, tensor_parallel_size, tokenizer, tokenizer_mode, tokenizer_revision,
  torch_compile_config, trust_remote_code, use_cute_dsl_bf16_bmm, use_cute_dsl_bf16_gemm, use_cute_dsl_blockscaling_bmm,
  use_cute_dsl_blockscaling_mm, use_fine_grained_sync, workspace]
recipe.llm_api_options.cuda_graph_config: [batch_sizes, enable_padding, max_batch_size, max_count,
  max_num_token, max_seq_len, mode, num_tokens, seq_lens, strategy]
recipe.llm_api_options.kv_cache_config: [attention_dp_events_gather_period_ms, avg_seq_len, block_reuse_config,
  copy_on_partial_reuse, cross_kv_cache_fraction, disk_cache_size, disk_prefetch_num_reqs, dtype,
  enable_block_reuse, enable_kv_pool_rebalance, enable_partial_reuse, enable_swa_scratch_reuse, event_buffer_max_size,
  fp8_context_mla_kv_len_cap, free_gpu_memory_fraction, host_cache_size, iteration_stats_interval,
  kv_cache_event_hash_algo, kv_events_config, kv_pool_rebalance_check_interval, kv_pool_rebalance_cooldown_secs,
  kv_pool_rebalance_min_sampled_kv_caches, kv_pool_rebalance_moving_average_decay, kv_pool_rebalance_ratio_threshold,
  kv_pool_rebalance_target_ratio_update_interval, mamba_ssm_cache_dtype, mamba_ssm_philox_rounds,
  mamba_ssm_stochastic_rounding, mamba_state_config, max_attention_window, max_gpu_total_bytes, max_tokens,
  max_util_for_resume, onboard_blocks, pool_ratio, secondary_offload_min_priority, sink_token_length,
  tokens_per_block, use_kv_cache_manager_v2, use_uvm]
recipe.memory: [multiplier, size_gib]
recipe.output_check: [enabled, max_divergence, prompts, reference_name]
recipe.scenario: [api_key_env, arrivals, burstiness, concurrency, dataset, duration_s, endpoint, extra_body,
  gpu, headers, isl_range, isl_stdev, mode, model, num_gpus, num_requests, osl_range, osl_stdev, prompt_seed,
  prompts, rate, repeats, seed, server_name, shared_prefix, target_concurrency, target_isl, target_osl,
  tokenizer, trace, trace_speed, warmup]
recipe.scenario.mix: [isl, osl, weight]
recipe.scenario.slo: [attainment, e2e_ms, tpot_ms, ttft_ms]
recipe.scenario.timeouts: [case_s, connect_s, request_s, stall_s, startup_s]
