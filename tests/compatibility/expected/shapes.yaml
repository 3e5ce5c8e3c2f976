deployment config:
  display_name: model
  recommendations:
  - configurations:
    - deployment_params:
        env_var: {NCCL_DEBUG: INFO}
        max_model_len: 1024
        params: <str>
        quantization: null
        weight_dtype: half
      model_details: null
      recommendation: <str>
    measured: null
    multi_model_deployment:
    - {env_var: null, gpu_count: 1, max_model_len: null, params: <str>, quantization: fp8, weight_dtype: null}
    shape_details:
      available: false
      core_count: null
      gpu_specs:
        cpu_count: null
        cpu_memory_in_gbs: null
        gpu_count: 2
        gpu_memory_in_gbs: 48
        gpu_type: L4
        quantization: [awq, fp8, gptq, int8, mxfp4]
        ranking: null
      memory_in_gbs: null
      name: 2xL4
      shape_series: GPU
    source: pre-defined
  troubleshoot: null
estimate:
  display_name: model
  recommendations:
  - configurations:
    - deployment_params: {env_var: null, max_model_len: 2048, params: <str>, quantization: null, weight_dtype: null}
      model_details: {kv_cache_size_gb: 0.0, model_size_gb: 0.0, total_model_gb: 0.0}
      recommendation: <str>
    measured: {concurrency: 2, engine: embedded, isl: 16, osl: 4, output_tok_s: 56.339, run: 20260307-120131-758d72}
    multi_model_deployment: []
    shape_details:
      available: false
      core_count: null
      gpu_specs:
        cpu_count: null
        cpu_memory_in_gbs: null
        gpu_count: 1
        gpu_memory_in_gbs: 80
        gpu_type: H100
        quantization: [awq, fp8, gptq, int8, mxfp4]
        ranking: null
      memory_in_gbs: null
      name: 1xH100
      shape_series: GPU
    source: estimate
  troubleshoot: <str>
recipe:
  display_name: model
  recommendations:
  - configurations:
    - deployment_params:
        env_var: {NCCL_DEBUG: INFO}
        max_model_len: 1024
        params: <str>
        quantization: null
        weight_dtype: null
      model_details: null
      recommendation: <str>
    measured: null
    multi_model_deployment: []
    shape_details:
      available: false
      core_count: null
      gpu_specs:
        cpu_count: null
        cpu_memory_in_gbs: null
        gpu_count: 1
        gpu_memory_in_gbs: 80
        gpu_type: H100
        quantization: [awq, fp8, gptq, int8, mxfp4]
        ranking: null
      memory_in_gbs: null
      name: 1xH100
      shape_series: GPU
    source: recipe example
  troubleshoot: <str>
