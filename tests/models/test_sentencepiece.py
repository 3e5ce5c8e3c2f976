import io
import random

import sentencepiece
from workload_models import generate_requests, write_model_directory

from harness.models.tokenizer import encode_text, load_tokenizer


def test_sentencepiece_model_gives_exact_text_prompts(tmp_path):
    rng, model_file = random.Random(0), io.BytesIO()
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 4))) for _ in range(2000)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_writer=model_file,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    model = write_model_directory(tmp_path, model_type="llama", vocab_size=500)
    (path := tmp_path / "tokenizer.model").write_bytes(model_file.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    for reference in (model, str(path)):
        assert encode_text(load_tokenizer(reference), "abc, é") == processor.encode("abc, é")
    prompt = generate_requests(model, isl=12, prompts="text")[0].prompt
    assert len(processor.encode(prompt)) == 12
