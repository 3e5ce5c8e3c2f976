"""The step loop: schedule chunks, run the model and append the output tokens."""

import time
from typing import Any, NamedTuple

import torch

from harness.embedded import resources
from harness.embedded.config import Architecture, EngineConfig
from harness.embedded.metrics import EngineMetrics
from harness.embedded.model import DecoderModel
from harness.embedded.runner import ModelRunner
from harness.embedded.scheduler import PAGE_SIZE, Scheduler, SequenceState
from harness.embedded.weights import create_checkpoint_loader, create_dummy_loader
from harness.models.hub import read_config


class TokenOutput(NamedTuple):
    sequence: SequenceState
    token: int
    finish_reason: str | None


class InferenceEngine:
    @torch.inference_mode()
    def __init__(self, config: EngineConfig) -> None:
        arch = Architecture.from_config(read_config(config.model), config)
        device, dtype = resources.choose_device(config), resources.choose_dtype(config, arch)
        resources.check_free_memory(config, arch, dtype)
        if config.load_format == "dummy":
            load_weight = create_dummy_loader(dtype, device)
        else:
            load_weight = create_checkpoint_loader(config.model, dtype, device)
        self.config = config
        self.model = DecoderModel(arch, load_weight, config.max_seq_len)
        cache = resources.allocate_kv_cache(config, self.model)
        self.runner = ModelRunner(config, self.model, cache)
        self.scheduler = Scheduler(config, cache_tokens=cache.shape[1] - PAGE_SIZE)
        self.metrics = EngineMetrics(self.scheduler, self.runner.counters)

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence`. This method is thread-safe."""
        self.scheduler.waiting.append(sequence)

    def run_step(self) -> list[TokenOutput] | None:
        """Return the tokens that one step generates, or None if no sequence is active."""
        if not (chunks := self.scheduler.schedule_step()):
            return None
        start_s = time.perf_counter()
        tokens = self.runner.run_batch(chunks)
        end_s = time.perf_counter()
        self.metrics.record_step(len(chunks))
        outputs = []
        for (sequence, begin, end), token in zip(chunks, tokens, strict=True):
            sequence.computed_tokens = end
            if not begin:
                sequence.scheduled_s = start_s
            if not sequence.remaining_prompt_tokens:
                sequence.append_token(token)
                if end == sequence.prompt_length:
                    sequence.first_token_s = end_s
                if sequence.finish_reason:
                    self.metrics.record_request(sequence, end_s)
                outputs.append(TokenOutput(sequence, token, sequence.finish_reason))
        return outputs

    def get_runtime_info(self) -> dict[str, Any]:
        config, runner = self.config, self.runner
        info: dict[str, Any] = {
            "device": config.device,
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "attention": self.model.attention_class.name,
            "torch": str(torch.__version__),
            "max_batch_size": config.max_batch_size,
            "max_num_tokens": config.max_num_tokens,
            "max_seq_len": config.max_seq_len,
            "prefix_caching": False,
            "kv_cache_tokens": self.scheduler.cache_tokens,
            "cuda_graphs_captured": len(runner.graphs),
            "shape_warmup_s": runner.warmup_s,
        }
        if config.decode_buckets:
            info.update(prompt_buckets=config.prompt_buckets, decode_buckets=config.decode_buckets)
        else:
            captured_sizes = sorted(block.row_count for (block,) in runner.graphs)
            info["cuda_graph_batch_sizes"] = captured_sizes or list(config.graph_sizes)
        return info
