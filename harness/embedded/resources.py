"""Selection of the engine's device, dtype and thread count, and KV cache allocation."""

import os

import psutil
import torch

from harness.devices import host
from harness.devices.machine import GIB
from harness.embedded.config import Architecture, EngineConfig
from harness.embedded.model import DecoderModel
from harness.embedded.scheduler import PAGE_SIZE, round_up_to_page
from harness.errors import DeviceError

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_KV_MEMORY_FRACTION = {"cuda": 0.9, "cpu": 0.5}


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise DeviceError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
            "build of torch that matches the driver, or hide the GPU with CUDA_VISIBLE_DEVICES=''."
        )
    return torch.device(config.device)


def choose_dtype(config: EngineConfig, arch: Architecture) -> torch.dtype:
    """Resolve `auto` to the checkpoint's 16-bit dtype if the hardware supports it natively."""
    if config.dtype != "auto":
        return _DTYPES[config.dtype]
    if config.device == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 and arch.dtype != "float16" else torch.float16
    return _DTYPES[host.detect_cpu_dtype()]


def choose_thread_count(config: EngineConfig) -> int:
    """Reserve one core for the HTTP server and the client: a step waits for its slowest thread."""
    if config.threads or os.environ.get("OMP_NUM_THREADS"):
        return config.threads or torch.get_num_threads()
    return max(1, min(psutil.cpu_count(logical=False) or 1, host.count_cpus()) - 1)


def check_free_memory(config: EngineConfig, arch: Architecture, dtype: torch.dtype) -> None:
    """Check before allocating: on a CPU, the OOM killer could kill this or another process."""
    element_gib = dtype.itemsize / GIB
    weights_gib = (arch.parameters_per_step + arch.vocab_size * arch.hidden_size) * element_gib
    request_gib = config.max_seq_len * arch.kv_elements_per_token * element_gib
    if weights_gib + request_gib > (free_gib := _measure_free_bytes(config) / GIB):
        raise DeviceError(
            f"{config.model}: its weights need {weights_gib:.1f} GiB and one request's KV cache "
            f"{request_gib:.1f} GiB, but the {config.device} device has {free_gib:.1f} GiB free. "
            "Choose a smaller model, or lower llm_api_options.max_seq_len."
        )


def _measure_free_bytes(config: EngineConfig) -> int:
    if config.device == "cpu":
        # A container's memory limit can be lower than the host's available memory.
        unused_bytes = host.read_memory_bytes() - psutil.Process().memory_full_info().uss
        return min(psutil.virtual_memory().available, unused_bytes)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def allocate_kv_cache(config: EngineConfig, model: DecoderModel) -> torch.Tensor:
    """Allocate the slots for a full batch in each layer, or as many as fit in memory."""
    arch, item_bytes = model.arch, model.dtype.itemsize
    activation_count = config.max_num_tokens * 4 * (arch.intermediate_size + arch.hidden_size)
    logit_count = config.max_batch_size * arch.vocab_size
    free_bytes = _measure_free_bytes(config) - (activation_count + logit_count) * item_bytes
    fraction = config.kv_memory_fraction or _KV_MEMORY_FRACTION[config.device]
    token_bytes = arch.kv_elements_per_token * item_bytes
    batch_slots = config.max_batch_size * round_up_to_page(config.max_seq_len)
    available_slots = int(free_bytes * fraction) // (token_bytes * PAGE_SIZE) * PAGE_SIZE
    requested_slots = round_up_to_page(config.kv_max_tokens or batch_slots)
    slot_count = min(batch_slots, requested_slots, available_slots)
    if slot_count < config.max_seq_len:
        raise DeviceError(
            f"The KV cache holds {max(0, slot_count)} tokens, but one request may need "
            f"{config.max_seq_len}. In llm_api_options, lower max_seq_len or max_num_tokens, or "
            "raise kv_cache_config.max_tokens or kv_cache_config.free_gpu_memory_fraction."
        )
    shape = (arch.layer_count, PAGE_SIZE + slot_count, 2, arch.kv_head_count, arch.head_dim)
    return torch.empty(shape, dtype=model.dtype, device=model.device)
