"""Classify the names of variables, options and flags as credentials or as known settings."""

import re
from functools import lru_cache


def split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CREDENTIAL_SUFFIX = re.compile(
    r"(^|[_.-])(token|secret|passw(or)?d|credentials?|authorization|(api|access|secret)[_-]?key)$"
    r"|_(key|pat)$",
    re.IGNORECASE,
)
"""Names whose values get no digest. Case ids and setup keys depend on it: do not change it."""

HEADER_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
# Stricter than a shell's names, which tokens such as `hf_abc` and `AKIA...` would also match.
_BARE_VARIABLE = re.compile(r"_*[A-Z][A-Z0-9]{0,15}(_+[A-Z0-9]{1,16})*")

_CREDENTIAL = re.compile(
    r"secret|passw(or)?d|passphrase|passcode|credential|authorization|connection_string"
    r"|(api|access|private)_?key(?!_(env|file|path)$)|(auth|access|api)_?tokens?$"
)
_CREDENTIAL_WORDS = split_names("""
    auth bearer cookie cookies cred creds dsn header headers jwt key keys licence license otp pass
    pat pin pw pwd sas sig signature token
""")
# Beside these words, a credential word has another meaning: token_threshold, pass_config.
_QUALIFIER_WORDS = split_names("""
    budget budgets config count dim dir disable enable env file head heads id ids index interval len
    length limit max memory min num path per prob ratio size threshold timeout use
""")
_SPECIAL_TOKEN = re.compile(r"(^|_)(bos|cls|eos|eot|image|mask|pad|sep|stop|unk|video)_token$")
_UNIT_SUFFIX = re.compile(r"(^|_)(first|max|min|next|per)_token$|^pwd$|_fusion_pass$")

_VARIABLE_PREFIXES = split_names("""
    cublas cublaslt cuda cudnn deepep dg fi flashinfer ggml gloo gomp habana hccl hf hip hsa kmp
    llama malloc mkl mpi nccl nixl nvidia nvshmem omp ompi onednn openblas pmix pt pytorch rccl rocm
    rocr safetensors sgl sglang tllm torch torchinductor transformers triton trtllm ucc ucx vllm
""")
_VARIABLES = split_names("""
    cublas_workspace_config fi_provider lang lc_all ld_library_path ld_preload nccl_net
    nvidia_driver_capabilities omp_places path pythonpath quant_config tmpdir torch_logs tz ucx_tls
""")
# The last word of an option, or of a variable that has one of the prefixes.
_SETTING_WORDS = split_names("""
    activation affinity algo algorithm arch architecture architectures attention attn backend
    backends bind bytes class cls conf connector debug device devices dtype format fraction hca
    ifname impl implementation interval kernel kernels layers layout len length level loader method
    mode model modules ops order parser partition plugin plugins policy precision processors profile
    proto quant quantization revision role runner scaling schedule scheme size sizes split strategy
    subsys task tokenizer transport type types utilization verbosity version warmup
""")
_PATH_WORDS = split_names("cache config dir directory file folder home path paths root template")
_OPTIONS = split_names("""
    alias attention_backend cache_type_k cache_type_k_draft cache_type_v cache_type_v_draft
    chat_template collect_detailed_traces communicator convert cpu_mask cpu_mask_batch
    cpu_offload_params cpu_range cpu_range_batch ctk ctkd ctv ctvd dev device_draft
    extra_llm_api_options fa fit flash_attn generation_config hf_repo hidden_act host
    ignore_patterns kv_cache_memory limit_mm_per_prompt lora mm_tensor_ipc model_draft model_name
    model_weights ngl numa offload_params ot override_kv override_tensor pooling port
    pt_load_map_location publisher reasoning reasoning_effort reasoning_end_str reasoning_start_str
    rms_norm samplers sampling_defaults sampling_seq served_model_name sm speculative_draft_model
    torchao_config ts
""")


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return the last dotted part in snake case, so `--apiKey` and `API_KEY` are equal."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name.rpartition(".")[2])
    return "_".join(re.findall(r"[^\W_]+", separated.lower()))


@lru_cache(maxsize=4096)
def is_credential(name: str) -> bool:
    name = normalize_name(name)
    if _CREDENTIAL.search(name):
        return True
    words = re.findall(r"[a-z]+", name)
    if _CREDENTIAL_WORDS.isdisjoint(words):
        return False
    if words[-1] in _CREDENTIAL_WORDS and words[0] not in ("enable", "disable"):
        return not (_SPECIAL_TOKEN.search(name) or _UNIT_SUFFIX.search(name))
    return _QUALIFIER_WORDS.isdisjoint(words)


def is_header_template(value: str) -> bool:
    """Return whether `value` is a variable's name, or one line of ASCII with `${VARIABLE}`."""
    literal_text, variable_count = HEADER_VARIABLE.subn("", value)
    if not variable_count:
        return bool(_BARE_VARIABLE.fullmatch(value))
    return value.isascii() and value.isprintable() and "${" not in literal_text


def is_known_variable(name: str, value: str) -> bool:
    """Return whether `name` is an engine, CUDA or communication-library setting."""
    name = normalize_name(name)
    has_prefix = name.partition("_")[0] in _VARIABLE_PREFIXES
    return name in _VARIABLES or (has_prefix and _is_setting(name, value))


def is_known_option(name: str, value: str) -> bool:
    name = normalize_name(name)
    return (
        name in _OPTIONS
        or name.startswith(("enable_", "disable_", "max_", "num_"))
        or bool(_SPECIAL_TOKEN.search(name))
        or _is_setting(name, value)
    )


def _is_setting(name: str, value: str) -> bool:
    """An unknown name may still have a value such as `0-3,8`, `127.0.0.1`, `32k` or `auto`."""
    last_word = name.rpartition("_")[2]
    return (
        last_word in _SETTING_WORDS
        or (last_word in _PATH_WORDS and bool(re.search(r"^[/.~<]|\.\w{2,11}$|^[\w.-]+/", value)))
        or bool(re.fullmatch(r"(?i)(\d{1,6}+[,.:|x -]*+)++([kmgt]i?b?|%)?|auto|none|null", value))
    )
