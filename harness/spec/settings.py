"""Machine and team settings, read from pytest's configuration, and the built-in model aliases."""

import configparser
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from harness.errors import InputError
from harness.files import read_text

# TensorRT-LLM's names refer to NVIDIA-internal directories. These have a public equivalent.
MODEL_ALIASES = {
    "tinyllama": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "bielik_11b_v2.2_instruct": "speakleash/Bielik-11B-v2.2-Instruct",
    "bielik_11b_v2.2_instruct_fp8": "speakleash/Bielik-11B-v2.2-Instruct-FP8",
    "deepseek_r1_0528_fp4": "nvidia/DeepSeek-R1-0528-FP4",
    "deepseek_r1_0528_fp4_v2": "nvidia/DeepSeek-R1-0528-FP4-v2",
    "deepseek_r1_0528_fp8": "deepseek-ai/DeepSeek-R1-0528",
    "deepseek_r1_distill_qwen_32b": "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B",
    "gemma_3_1b_it": "google/gemma-3-1b-it",
    "gemma_3_12b_it": "google/gemma-3-12b-it",
    "gemma_3_27b_it": "google/gemma-3-27b-it",
    "gpt_oss_20b_fp4": "openai/gpt-oss-20b",
    "gpt_oss_120b_fp4": "openai/gpt-oss-120b",
    "llama_v3.1_8b": "meta-llama/Llama-3.1-8B",
    "llama_v3.1_8b_instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "llama_v3.1_8b_instruct_fp4": "nvidia/Llama-3.1-8B-Instruct-NVFP4",
    "llama_v3.1_8b_instruct_fp8": "nvidia/Llama-3.1-8B-Instruct-FP8",
    "llama_v3.1_70b": "meta-llama/Llama-3.1-70B",
    "llama_v3.1_70b_instruct": "meta-llama/Llama-3.1-70B-Instruct",
    "llama_v3.1_70b_instruct_fp8": "nvidia/Llama-3.1-70B-Instruct-FP8",
    "llama_v3.1_405b_instruct_fp8": "nvidia/Llama-3.1-405B-Instruct-FP8",
    "llama_v3.1_nemotron_nano_8b": "nvidia/Llama-3.1-Nemotron-Nano-8B-v1",
    "llama_v3.2_1b": "meta-llama/Llama-3.2-1B",
    "llama_v3.3_70b_instruct": "meta-llama/Llama-3.3-70B-Instruct",
    "llama_v3.3_70b_instruct_fp4": "nvidia/Llama-3.3-70B-Instruct-NVFP4",
    "llama_v3.3_70b_instruct_fp8": "nvidia/Llama-3.3-70B-Instruct-FP8",
    "llama_v3.3_nemotron_super_49b": "nvidia/Llama-3_3-Nemotron-Super-49B-v1",
    "llama_v3.3_nemotron_super_49b_fp8": "nvidia/Llama-3_3-Nemotron-Super-49B-v1-FP8",
    "llama_v4_maverick_17b_128e_instruct_fp8": "nvidia/Llama-4-Maverick-17B-128E-Instruct-FP8",
    "llama_v4_scout_17b_16e_instruct_fp8": "nvidia/Llama-4-Scout-17B-16E-Instruct-FP8",
    "ministral_8b": "mistralai/Ministral-8B-Instruct-2410",
    "mistral_nemo_12b_base": "mistralai/Mistral-Nemo-Base-2407",
    "mixtral_8x7b_v0.1": "mistralai/Mixtral-8x7B-v0.1",
    "mixtral_8x7b_v0.1_instruct": "mistralai/Mixtral-8x7B-Instruct-v0.1",
    "nvidia_nemotron_nano_9b_v2_nvfp4": "nvidia/NVIDIA-Nemotron-Nano-9B-v2-NVFP4",
    "phi_3_mini_128k_instruct": "microsoft/Phi-3-mini-128k-instruct",
    "phi_4_mini_instruct": "microsoft/Phi-4-mini-instruct",
    "phi_4_multimodal_instruct": "microsoft/Phi-4-multimodal-instruct",
    "qwen2_5_vl_7b_instruct": "Qwen/Qwen2.5-VL-7B-Instruct",
    "qwen3_0.6b": "Qwen/Qwen3-0.6B",
    "qwen3_8b": "Qwen/Qwen3-8B",
    "qwen3_8b_fp4": "nvidia/Qwen3-8B-NVFP4",
    "qwen3_8b_fp8": "nvidia/Qwen3-8B-FP8",
    "qwen3_14b": "Qwen/Qwen3-14B",
    "qwen3_14b_fp4": "nvidia/Qwen3-14B-NVFP4",
    "qwen3_14b_fp8": "nvidia/Qwen3-14B-FP8",
    "qwen3_30b_a3b": "Qwen/Qwen3-30B-A3B",
    "qwen3_32b": "Qwen/Qwen3-32B",
    "qwen3_32b_fp4": "nvidia/Qwen3-32B-NVFP4",
    "qwen3_32b_fp8": "Qwen/Qwen3-32B-FP8",
}
DEFAULT_OUTPUT_DIRECTORY = Path("reports")
_PREFIX = "recipebench_"
# Each file with its section, in the order in which pytest looks for them.
_CONFIG_FILES = {
    "pytest.toml": "pytest",
    ".pytest.toml": "pytest",
    "pytest.ini": "pytest",
    ".pytest.ini": "pytest",
    "pyproject.toml": "tool.pytest",
    "tox.ini": "pytest",
    "setup.cfg": "tool:pytest",
}


@dataclass(frozen=True)
class Settings:
    root: Path = field(default_factory=Path.cwd)
    """The directory of the configuration file, and the base of relative paths."""
    engines: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each engine, the executable or command prefix that starts it."""
    recipes: tuple[Path, ...] = ()
    """Additional recipe directories."""
    models: Mapping[str, str] = field(default_factory=dict)
    """Additional model aliases."""
    devices: tuple[str, ...] = ()
    """Devices declared instead of detected."""
    memory: Mapping[str, str] = field(default_factory=dict)
    """For each engine, a size or a multiplier that overrides its predicted memory."""

    @cached_property
    def aliases(self) -> Mapping[str, str]:
        return {**MODEL_ALIASES, **self.models}

    @classmethod
    def from_ini(cls, get_lines: Callable[[str], Sequence[str]], root: Path) -> Self:
        def parse_pairs(key: str) -> dict[str, str]:
            values = {}
            for line in get_lines(_PREFIX + key):
                name, _, value = (part.strip() for part in line.partition("="))
                if not value:
                    raise InputError(f"{_PREFIX}{key}: {line!r} should read 'name = value'.")
                values[name] = value
            return values

        try:
            commands = {
                name: tuple(shlex.split(text)) for name, text in parse_pairs("engines").items()
            }
        except ValueError as error:
            raise InputError(f"{_PREFIX}engines: {error}.") from None
        recipe_paths = map(Path, get_lines(f"{_PREFIX}recipes"))
        return cls(
            root=root,
            engines=commands,
            recipes=tuple(root / path.expanduser() for path in recipe_paths),
            models=parse_pairs("models"),
            devices=tuple(get_lines(f"{_PREFIX}devices")),
            memory=parse_pairs("memory"),
        )

    @classmethod
    def from_cwd(cls) -> Self:
        """Return the settings that pytest would use in the working directory."""
        root, ini = _find_pytest_config(Path.cwd())
        return cls.from_ini(lambda key: _split_lines(ini.get(key, "")), root)


def has_pytest_config(root: Path) -> bool:
    """Return whether `Settings.from_cwd` finds `root` from its subdirectories."""
    return _read_pytest_config(root) is not None


def _find_pytest_config(start: Path) -> tuple[Path, Mapping[str, Any]]:
    for directory in (start, *start.parents):
        if (ini := _read_pytest_config(directory)) is not None:
            return directory, ini
    return start, {}


def _read_pytest_config(directory: Path) -> Mapping[str, Any] | None:
    """As in pytest, a file that is named for pytest counts even if it has no settings."""
    for name, section in _CONFIG_FILES.items():
        if (path := directory / name).is_file():
            ini = _read_section(path, section)
            if ini or "pytest" in name:
                return ini
    return None


def _read_section(path: Path, name: str) -> Mapping[str, Any]:
    text = read_text(path, limit_mib=1)
    try:
        if path.suffix == ".toml":
            table = tomllib.loads(text)
            for key in name.split("."):
                table = table.get(key, {})
            return dict(table.get("ini_options", table))
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_string(text)
    except (tomllib.TOMLDecodeError, configparser.Error) as error:
        raise InputError(f"{path}: {error}") from None
    return dict(parser[name]) if name in parser else {}


def _split_lines(value: str | list[str]) -> list[str]:
    lines = value.splitlines() if isinstance(value, str) else value
    return [line.strip() for line in lines if line.strip()]
