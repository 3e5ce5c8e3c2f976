"""Loaders for model weights, addressed by their names in a Hugging Face checkpoint."""

from collections.abc import Callable

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from harness.errors import InputError
from harness.models.hub import fetch_weight_files

WeightLoader = Callable[[str, tuple[int, ...]], Tensor]
"""Takes the name and the expected shape of a tensor, and returns the tensor."""


def create_checkpoint_loader(model: str, dtype: torch.dtype, device: torch.device) -> WeightLoader:
    files: dict[str, safe_open] = {}
    for path in fetch_weight_files(model):
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} cannot be read ({error}). Download it again.") from None
        files |= dict.fromkeys(file.keys(), file)

    def read_weight(name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in files:
            raise InputError(
                f"{model} has no tensor {name} in its safetensors files. "
                "To measure without weights, set llm_api_options.load_format: dummy."
            )
        tensor: Tensor = files[name].get_tensor(name)
        if tensor.shape != shape:
            raise InputError(
                f"{model}: {name} has shape {tuple(tensor.shape)}, but config.json implies "
                f"{shape}. Use the config.json that belongs to these weights."
            )
        # Copy the tensor, so that no step incurs a page fault in the memory-mapped file.
        return tensor.to(device, dtype, copy=True)

    return read_weight


def create_dummy_loader(dtype: torch.dtype, device: torch.device) -> WeightLoader:
    """Generate seeded random weights, scaled so that no activation overflows or is denormal."""
    generator = torch.Generator(device).manual_seed(0)

    def generate_weight(name: str, shape: tuple[int, ...]) -> Tensor:
        # Sample in float32, so that every dtype gets the same weights.
        tensor = torch.empty(shape, device=device)
        if name.endswith("norm.weight"):
            return tensor.fill_(1).to(dtype)
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-bound, bound, generator=generator).to(dtype)

    return generate_weight
