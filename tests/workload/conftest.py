import pytest
from workload_models import TOKENIZER_FAMILIES, write_model_directory


@pytest.fixture(scope="session")
def dummy_model(tmp_path_factory):
    """A model directory with only a config.json."""
    directory = tmp_path_factory.mktemp("dummy")
    return write_model_directory(
        directory,
        vocab_size=5000,
        bos_token_id=1,
        eos_token_id=[2, 4999],
        max_position_embeddings=512,
    )


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return write_model_directory(tmp_path_factory.mktemp("text"), "byte-level")


@pytest.fixture(scope="session", params=TOKENIZER_FAMILIES)
def any_text_model(request, tmp_path_factory):
    return write_model_directory(tmp_path_factory.mktemp(request.param), request.param)
