"""The embedded engine's log-probabilities on CUDA, and on the CPU to validate the test itself."""

import pytest
from embedded_engines import BUCKET_OPTIONS, GRAPH_OPTIONS, PROMPTS, create_engine
from tiny_models import write_tiny_model

from harness.embedded.scheduler import SequenceState


def generate_logprobs(engine):
    """Every other request asks for none. One is added per step, to mix prefill and decode."""
    sequences = [
        SequenceState(list(prompt), 4, top_logprob_count=None if index % 2 else 3)
        for index, prompt in enumerate(PROMPTS)
    ]
    for sequence in sequences:
        engine.add_sequence(sequence)
        engine.run_step()
    while engine.run_step() is not None:
        pass
    assert [len(sequence.logprobs) for sequence in sequences] == [4, 0, 4, 0, 4, 0, 4]
    return [v for s in sequences for position in s.logprobs for _, v in position.alternatives]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_and_buckets_give_the_logprobs_of_eager_mode(device, tmp_path):
    options = {"device": device, "load_format": "dummy"}
    expected = generate_logprobs(create_engine(write_tiny_model(tmp_path), **options))
    for shapes in (GRAPH_OPTIONS, GRAPH_OPTIONS | BUCKET_OPTIONS):
        actual = generate_logprobs(create_engine(tmp_path, **options, **shapes))
        assert actual == pytest.approx(expected, abs=1e-3)
