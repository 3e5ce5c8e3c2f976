"""The field names in TensorRT-LLM's `llm_args.py`, from 1.0 on, that recipes do not model."""

from harness.redaction.names import split_names

LLM_ARGS = split_names("""
    allreduce_strategy attention_dp_config attn_backend auto_parallel auto_parallel_world_size
    backend batch_wait_max_tokens_ratio batch_wait_timeout_iters batch_wait_timeout_ms
    batched_logits_processor batching_type build_config cache_transceiver_config calib_config
    checkpoint_format checkpoint_io_policy checkpoint_loader context_parallel_size cp_config
    custom_tokenizer decoding_config disable_flashinfer_sampling disable_mm_encoder dwdp_config
    embedding_parallel_mode enable_autotuner enable_build_cache
    enable_early_first_token_response enable_encoder_decoder_mixed_cuda_graph
    enable_energy_metrics enable_in_graph_sampling enable_iter_perf_stats enable_iter_req_stats
    enable_layerwise_nvtx_marker enable_lm_head_tp_in_adp enable_lora
    enable_low_latency_host_dispatch enable_min_latency enable_mixed_sampler
    enable_mla_skip_correction enable_prompt_adapter enable_resource_governor enable_sleep
    enable_speculative_beam_history_d2h enable_tqdm enable_trtllm_sampler encode_only
    encoder_cuda_graph_config encoder_max_batch_size encoder_max_num_tokens env_overrides
    extended_runtime_perf_knob_config fail_fast_on_attention_window_too_large fast_build
    force_dynamic_quantization garbage_collection_gen0_threshold gather_generation_logits
    generation_config gms_config gpus_per_node guided_decoding_backend iter_stats_max_iterations
    kv_cache_compression_config kv_connector_config layer_wise_benchmarks_config lora_config
    max_beam_width max_input_len max_prompt_adapter_token max_stats_len
    mla_skip_correction_threshold mm_encoder_only model model_kwargs moe_cluster_parallel_size
    moe_config moe_tensor_parallel_size mpi_session multimodal_config mx_config
    normalize_log_probs num_postprocess_workers num_serve_frontends nvfp4_gemm_config
    orchestrator_type otlp_traces_endpoint peft_cache_config perf_metrics_max_requests
    postprocess_tokenizer_dir pp_partition prefill_capture_num_tokens prefill_cuda_graph_backend
    print_iter_log prometheus_metrics_config quant_config ray_placement_config
    ray_worker_extension_cls ray_worker_nsight_options reasoning_parser reorder_policy_config
    request_stats_max_iterations return_perf_metrics revision sampler_force_async_worker
    sampler_type scheduler_config skip_tokenizer_init sleep_config sparse_attention_config
    telemetry_config tokenizer tokenizer_mode tokenizer_revision torch_compile_config
    use_cute_dsl_bf16_bmm use_cute_dsl_bf16_gemm use_cute_dsl_blockscaling_bmm
    use_cute_dsl_blockscaling_mm use_fine_grained_sync workspace
""")
KV_CACHE_CONFIG = split_names("""
    attention_dp_events_gather_period_ms avg_seq_len block_reuse_config copy_on_partial_reuse
    cross_kv_cache_fraction disk_cache_size disk_prefetch_num_reqs enable_kv_pool_rebalance
    enable_partial_reuse enable_swa_scratch_reuse event_buffer_max_size
    fp8_context_mla_kv_len_cap host_cache_size iteration_stats_interval kv_cache_event_hash_algo
    kv_events_config kv_pool_rebalance_check_interval kv_pool_rebalance_cooldown_secs
    kv_pool_rebalance_min_sampled_kv_caches kv_pool_rebalance_moving_average_decay
    kv_pool_rebalance_ratio_threshold kv_pool_rebalance_target_ratio_update_interval
    mamba_ssm_cache_dtype mamba_ssm_philox_rounds mamba_ssm_stochastic_rounding
    mamba_state_config max_attention_window max_gpu_total_bytes max_util_for_resume
    onboard_blocks pool_ratio secondary_offload_min_priority sink_token_length
    use_kv_cache_manager_v2 use_uvm
""")
CUDA_GRAPH_CONFIG = split_names("max_num_token max_seq_len mode num_tokens seq_lens")
