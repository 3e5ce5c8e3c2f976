"""The decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from harness.embedded.attention import Attention, choose_attention
from harness.embedded.batch import BatchShape, unpack_inputs
from harness.embedded.config import Architecture
from harness.embedded.weights import WeightLoader


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        # oneDNN would otherwise rearrange the weight on every call.
        self.is_packed = weight.is_cpu and _is_onednn_supported(weight.dtype)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight) if self.is_packed else weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if not self.is_packed:
            return functional.linear(x, self.weight, self.bias)
        packed_linear = torch.ops.mkldnn._linear_pointwise.default
        y: Tensor = packed_linear(x, self.weight, self.bias, "none", [], "")
        return y

    def add_to_residual(self, residual: Tensor, x: Tensor) -> None:
        if self.is_packed or self.bias is not None:
            residual.add_(self(x))
        else:
            residual.addmm_(x, self.weight.T)


def _is_onednn_supported(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float) -> None:
        self.weight, self.eps = weight, eps
        # On a CPU, rms_norm runs many operators. If |x| cannot overflow, four are sufficient:
        # x / sqrt(mean(x^2) + eps) = sqrt(n) x / hypot(|x|, sqrt(n eps))
        self.uses_vector_norm = weight.is_cpu and weight.dtype != torch.float16
        self.scaled_weight = weight * len(weight) ** 0.5
        self.min_norm = weight.new_full((), (len(weight) * eps) ** 0.5)

    def __call__(self, x: Tensor) -> Tensor:
        if self.uses_vector_norm:
            norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
            return x.div(norm.hypot_(self.min_norm)).mul_(self.scaled_weight)
        return torch.rms_norm(x, self.weight.shape, self.weight, self.eps)


class DecoderLayer:
    def __init__(self, arch: Architecture, load_weight: WeightLoader, prefix: str) -> None:
        def load_norm(name: str, size: int) -> RmsNorm:
            return RmsNorm(load_weight(f"{prefix}.{name}.weight", (size,)), arch.rms_norm_eps)

        def load_fused(module: str, in_size: int, has_bias: bool, **out_sizes: int) -> Linear:
            sizes = {f"{prefix}.{module}.{name}_proj": size for name, size in out_sizes.items()}
            weight = torch.cat([load_weight(f"{n}.weight", (s, in_size)) for n, s in sizes.items()])
            biases = [load_weight(f"{n}.bias", (s,)) for n, s in sizes.items() if has_bias]
            return Linear(weight, torch.cat(biases) if has_bias else None)

        hidden_size, mlp_size = arch.hidden_size, arch.intermediate_size
        q_size, kv_size = arch.head_count * arch.head_dim, arch.kv_head_count * arch.head_dim
        qkv_bias = arch.attention_bias or arch.model_type == "qwen2"
        qk_norm_names = ("q_norm", "k_norm") if arch.model_type == "qwen3" else ()
        self.arch = arch
        self.attention_norm = load_norm("input_layernorm", hidden_size)
        self.qkv = load_fused("self_attn", hidden_size, qkv_bias, q=q_size, k=kv_size, v=kv_size)
        self.qk_norms = [load_norm(f"self_attn.{name}", arch.head_dim) for name in qk_norm_names]
        self.output = load_fused("self_attn", q_size, arch.attention_bias, o=hidden_size)
        self.mlp_norm = load_norm("post_attention_layernorm", hidden_size)
        self.gate_up = load_fused("mlp", hidden_size, arch.mlp_bias, gate=mlp_size, up=mlp_size)
        self.down = load_fused("mlp", mlp_size, arch.mlp_bias, down=hidden_size)

    def __call__(self, x: Tensor, rope: list[Tensor], attention: Attention, cache: Tensor) -> None:
        """Add this layer's output to the residual stream `x`, in place."""
        q_count, kv_count = self.arch.head_count, self.arch.kv_head_count
        qkv = self.qkv(self.attention_norm(x)).view(-1, q_count + 2 * kv_count, self.arch.head_dim)
        queries, qk = qkv[:, :q_count], qkv[:, :-kv_count]
        if self.qk_norms:
            for norm, heads in zip(self.qk_norms, (queries, qk[:, q_count:]), strict=True):
                heads.copy_(norm(heads))
        _apply_rope(qk, *rope)
        self.output.add_to_residual(x, attention(queries, qkv[:, q_count:], cache))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        self.down.add_to_residual(x, functional.silu(gate).mul_(up))


class DecoderModel:
    def __init__(self, arch: Architecture, load_weight: WeightLoader, max_seq_len: int) -> None:
        self.arch = arch
        embedding_shape = (arch.vocab_size, arch.hidden_size)
        self.embedding = load_weight("model.embed_tokens.weight", embedding_shape)
        prefixes = (f"model.layers.{index}" for index in range(arch.layer_count))
        self.layers = [DecoderLayer(arch, load_weight, prefix) for prefix in prefixes]
        norm_weight = load_weight("model.norm.weight", (arch.hidden_size,))
        self.norm = RmsNorm(norm_weight, arch.rms_norm_eps)
        is_tied = arch.tie_word_embeddings
        head_weight = self.embedding if is_tied else load_weight("lm_head.weight", embedding_shape)
        self.head = Linear(head_weight)
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.rope_table = _build_rope_table(arch, max_seq_len).to(self.device, self.dtype)
        self.attention_class = choose_attention(self.device, self.dtype, arch.head_dim)

    def __call__(self, packed: Tensor, shape: BatchShape, cache: Tensor) -> Tensor:
        """Return each row's logits, running only the first `len(cache)` layers.

        The operators depend only on `shape` and never sync with the host, as graphs require.
        """
        inputs = unpack_inputs(packed, shape)
        attention = self.attention_class(self.arch, shape, inputs)
        rope = list(self.rope_table.index_select(1, inputs.positions))
        x = self.embedding.index_select(0, inputs.tokens)
        for layer, layer_cache in zip(self.layers, cache, strict=False):
            layer(x, rope, attention, layer_cache)
        return self.head(self.norm(x.index_select(0, inputs.last_token_indices)))


def _build_rope_table(arch: Architecture, length: int) -> Tensor:
    """Return [2, position, 1, head_dim]: the factors for a head and for its swapped halves."""
    rope = arch.rope_settings
    frequencies = 1 / arch.rope_theta ** (torch.arange(0, arch.head_dim, 2) / arch.head_dim)
    if arch.rope_type == "linear":
        frequencies /= rope["factor"]
    elif arch.rope_type == "llama3":
        # Scale down frequencies with few cycles in the original context; leave high ones unchanged.
        cycles = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        unscaled_weight = ((cycles - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, unscaled_weight)
    angles = torch.arange(length)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)])


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    first_half, second_half = heads.chunk(2, dim=-1)
    swapped = torch.cat([second_half, first_half], dim=-1)
    heads.mul_(cos).addcmul_(swapped, sin)
