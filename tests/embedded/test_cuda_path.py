"""CPU tests of the CUDA code path, using fakes. `tests/gpu` runs it on a GPU."""

from contextlib import contextmanager

import msgspec
import pytest
import torch
from embedded_engines import (
    BUCKET_OPTIONS,
    GRAPH_OPTIONS,
    OUTPUT_LENGTHS,
    PROMPTS,
    create_engine,
    generate_outputs,
)
from tiny_models import write_tiny_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.embedded.attention import FlashAttention, PortableAttention
from harness.embedded.batch import BatchBlock, pack_inputs
from harness.embedded.model import DecoderModel
from harness.embedded.runner import ModelRunner


@pytest.fixture(params=["mistral", "qwen3"])
def model(request, tmp_path):
    return write_tiny_model(tmp_path, request.param, sliding_window=24)


class FakeCudaGraph(TorchDispatchMode):
    """Records operators and replays them on the same tensors, without the model's Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, output))
        return output

    def replay(self):
        for operator, args, kwargs, output in self.calls:
            replayed_output = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(output), tree_leaves(replayed_output), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def capture_pools(monkeypatch):
    """Replace CUDA graphs with `FakeCudaGraph`, and return the memory pool of each capture."""
    capture_pools = []

    @contextmanager
    def capture_graph(graph, pool):
        capture_pools.append(pool)
        with graph:
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    return capture_pools


@pytest.fixture
def flash_kernel(monkeypatch):
    """Replace FlashAttention's variable-length kernel. Its mask is aligned to the last key."""

    def run_kernel(q, k, v, q_starts, k_starts, max_q, max_k, *, seqused_k, window_size_left, **_):
        assert q_starts.dtype == k_starts.dtype == seqused_k.dtype == torch.int32
        assert len(q_starts) == len(k_starts) == len(seqused_k) + 1
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        output = torch.empty_like(q)
        for row, length in enumerate(seqused_k.tolist()):
            queries = slice(q_starts[row], q_starts[row + 1])
            keys = slice(k_starts[row], k_starts[row] + length)
            assert len(q[queries]) <= max_q
            assert length <= max_k
            query_positions = torch.arange(length - len(q[queries]), length)
            distance = query_positions[:, None] - torch.arange(length)
            visible = (distance >= 0) & (distance <= (window_size_left or length))
            heads_first = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
            output[queries] = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, visible, enable_gqa=True
            ).transpose(0, 1)
        return (output,)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", run_kernel, raising=False)


@pytest.mark.parametrize("attention_class", [FlashAttention, PortableAttention])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_decode_step_reads_no_value_on_the_host(model, attention_class, device):
    """A fake tensor has no values: a synchronisation or a data-dependent shape would raise."""
    arch, shape = create_engine(model, load_format="dummy").model.arch, (BatchBlock(4, 1, 256),)
    with FakeTensorMode(), torch.inference_mode():
        tensor_options = {"dtype": torch.float16, "device": device}
        fake_model = DecoderModel(
            arch, lambda name, size: torch.empty(size, **tensor_options), max_seq_len=256
        )
        fake_model.attention_class = attention_class
        packed = torch.empty(len(pack_inputs([], shape)), dtype=torch.int64, device=device)
        cache = torch.empty(
            arch.layer_count, 512, 2, arch.kv_head_count, arch.head_dim, **tensor_options
        )
        assert fake_model(packed, shape, cache).shape == (4, arch.vocab_size)
        with pytest.raises(RuntimeError):
            packed[0].item()


@pytest.mark.parametrize("options", [{"max_num_tokens": 16}, GRAPH_OPTIONS, BUCKET_OPTIONS])
def test_flash_attention_matches_portable_attention(model, options, flash_kernel):
    expected = generate_outputs(create_engine(model, load_format="dummy"), PROMPTS, OUTPUT_LENGTHS)
    engine = create_engine(model, load_format="dummy", **options)
    engine.model.attention_class = FlashAttention
    engine.runner.cache.data.fill_(torch.nan)
    assert generate_outputs(engine, PROMPTS, OUTPUT_LENGTHS) == expected


@pytest.mark.parametrize(
    ("options", "row_counts"),
    [(GRAPH_OPTIONS, [8, 3, 1]), (GRAPH_OPTIONS | BUCKET_OPTIONS, [8, 2])],
)
def test_graphs_are_captured_largest_first_in_one_pool_and_replayed(
    model, options, row_counts, capture_pools
):
    engine = create_engine(model, load_format="dummy", **options)
    expected = generate_outputs(engine, PROMPTS, OUTPUT_LENGTHS)
    cuda_config = msgspec.structs.replace(engine.config, device="cuda")
    engine.runner = runner = ModelRunner(cuda_config, engine.model, engine.runner.cache)
    assert [block.row_count for (block,) in runner.graphs] == row_counts
    assert capture_pools == [capture_pools[0]] * len(row_counts)
    assert generate_outputs(engine, PROMPTS, OUTPUT_LENGTHS) == expected
    assert all(graph.pinned_inputs[0] for graph in runner.graphs.values()), (
        "a graph was never replayed with real tokens"
    )
    assert engine.get_runtime_info()["cuda_graphs_captured"] == len(row_counts)
