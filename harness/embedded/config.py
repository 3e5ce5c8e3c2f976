"""The engine configuration (`engine.json`) and the model architecture (`config.json`)."""

from typing import Annotated, Any, Literal, Self

import msgspec

from harness.errors import InputError
from harness.planning.plan import Bucket

PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]

_SUPPORTED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class EngineConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    max_batch_size: PositiveInt
    max_num_tokens: PositiveInt
    max_seq_len: PositiveInt
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    chunked_prefill: bool = True
    stream_interval: PositiveInt = 1
    threads: PositiveInt | None = None
    kv_memory_fraction: float | None = None
    kv_max_tokens: PositiveInt | None = None
    graph_sizes: tuple[PositiveInt, ...] = ()
    graph_padding: bool = False
    """Pad a batch whose size has no graph to the next larger graph size."""
    prompt_buckets: tuple[Bucket, ...] = ()
    decode_buckets: tuple[Bucket, ...] = ()
    """If set, these replace `graph_sizes`: with graphs enabled, one is captured per bucket."""


class Architecture(msgspec.Struct, frozen=True):
    model_type: str
    layer_count: PositiveInt = msgspec.field(name="num_hidden_layers")
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    head_count: PositiveInt = msgspec.field(name="num_attention_heads")
    vocab_size: PositiveInt
    kv_head_count: int = msgspec.field(name="num_key_value_heads", default=0)
    head_dim: int = 0
    rms_norm_eps: PositiveFloat = 1e-6
    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000
    rope_settings: dict[str, PositiveFloat] = {}
    window: PositiveInt | None = None
    """The sliding window in tokens, including the query's; None if it covers the whole context."""
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    dtype: str = "bfloat16"

    @classmethod
    def from_config(cls, config: dict[str, Any], engine_config: EngineConfig) -> Self:
        model = engine_config.model
        try:
            arch = msgspec.convert(_normalize_config(config, engine_config), cls)
        except KeyError as missing_key:
            raise InputError(f"{model}: config.json has no {missing_key}. Add it.") from None
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"{model}: config.json is invalid: {error}.") from None
        kv_head_count = arch.kv_head_count or arch.head_count
        if arch.head_count % kv_head_count:
            raise InputError(
                f"{model}: in config.json, num_attention_heads ({arch.head_count}) must be a "
                f"multiple of num_key_value_heads ({kv_head_count})."
            )
        default_dim = 128 if arch.model_type == "qwen3" else arch.hidden_size // arch.head_count
        head_dim = arch.head_dim or default_dim
        return msgspec.structs.replace(arch, kv_head_count=kv_head_count, head_dim=head_dim)

    @property
    def parameters_per_step(self) -> int:
        """The number of matrix elements that each step reads, in the layers and the output head."""
        attention_width = 2 * (self.head_count + self.kv_head_count) * self.head_dim
        layer_width = attention_width + 3 * self.intermediate_size
        return self.hidden_size * (self.layer_count * layer_width + self.vocab_size)

    @property
    def kv_elements_per_token(self) -> int:
        return self.layer_count * 2 * self.kv_head_count * self.head_dim


def _normalize_config(config: dict[str, Any], engine_config: EngineConfig) -> dict[str, Any]:
    """Map `config`, as written by any transformers version, to the fields of `Architecture`."""
    model = engine_config.model
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    for field, value, supported_values in (
        ("model_type", config.get("model_type"), _SUPPORTED_MODEL_TYPES),
        ("hidden_act", config.get("hidden_act", "silu"), ("silu",)),
        ("rope_type", rope_type, tuple(_ROPE_SETTINGS)),
    ):
        if value not in supported_values:
            raise _build_unsupported_error(model, f"{field} {value!r}", ", ".join(supported_values))
    if config.get("quantization_config"):
        raise _build_unsupported_error(model, "a quantization_config", "unquantized weights")
    fields = config | {
        "rope_type": rope_type,
        "rope_theta": rope.get("rope_theta", config.get("rope_theta")),
        "rope_settings": {name: rope[name] for name in _ROPE_SETTINGS[rope_type]},
        "window": _get_sliding_window(config, model, engine_config.max_seq_len),
        "dtype": config.get("dtype", config.get("torch_dtype")),
    }
    return {name: value for name, value in fields.items() if value is not None}


def _get_sliding_window(config: dict[str, Any], model: str, max_seq_len: int) -> int | None:
    is_mistral = config["model_type"] == "mistral"
    is_enabled = is_mistral or config.get("use_sliding_window")
    window: int | None = config.get("sliding_window", 4096)
    if not is_enabled or window is None or window >= max_seq_len:
        return None
    if is_mistral:
        return window
    raise _build_unsupported_error(model, "use_sliding_window", f"max_seq_len <= {window} with it")


def _build_unsupported_error(model: str, setting: str, supported: str) -> InputError:
    return InputError(
        f"{model}: config.json has {setting}, but the embedded engine supports only "
        f"{supported}. Choose another model, or another engine with --engine."
    )
