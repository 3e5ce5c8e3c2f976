"""Helpers that run the embedded engine in the test process."""

import random

import msgspec
import torch

from harness.embedded.batch import compute_unpadded_shape, pack_inputs
from harness.embedded.config import EngineConfig
from harness.embedded.engine import InferenceEngine
from harness.embedded.scheduler import SequenceState


def create_engine(model, **options):
    torch.set_num_threads(1)  # Thread synchronization is very slow on a loaded machine.
    limits = {"max_batch_size": 8, "max_num_tokens": 256, "max_seq_len": 256, "dtype": "float32"}
    return InferenceEngine(msgspec.convert({"model": str(model)} | limits | options, EngineConfig))


def make_random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(3, 1024), k=length) for length in lengths]


PROMPTS = make_random_prompts(1, 70, 5, 5, 130, 63, 33)
OUTPUT_LENGTHS = [20, 4, 12, 1, 9, 6, 16]
GRAPH_OPTIONS = {"graph_sizes": (1, 3, 8), "graph_padding": True}
BUCKET_OPTIONS = {"prompt_buckets": [(2, 8), (3, 48)], "decode_buckets": [(2, 40), (8, 200)]}


def generate_outputs(engine, prompts, output_lengths):
    """Return each prompt's output. One request is added per step, to mix prefill and decode."""
    sequences = [
        SequenceState(list(p), count) for p, count in zip(prompts, output_lengths, strict=True)
    ]
    for sequence in sequences:
        engine.add_sequence(sequence)
        engine.run_step()
    while engine.run_step() is not None:
        pass
    return [sequence.tokens[sequence.prompt_length :] for sequence in sequences]


@torch.inference_mode()
def compute_decode_logits(engine, prompts):
    """Return the logits of one decode step over `prompts`, each followed by the same token."""
    sequences = [SequenceState(list(prompt), 2) for prompt in prompts]
    for sequence in sequences:
        engine.add_sequence(sequence)
    engine.run_step()
    for sequence in sequences:
        sequence.tokens[-1] = 7
    shape = compute_unpadded_shape(chunks := engine.scheduler.schedule_step())
    packed = torch.from_numpy(pack_inputs(chunks, shape)).to(engine.model.device)
    return engine.model(packed, shape, engine.runner.cache).float()
