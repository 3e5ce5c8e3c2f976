"""Small models for workload tests, with a tokenizer of each family trained at test time."""

import json
import random
import string

import planned
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from harness.workload.generator import WorkloadGenerator

TOKENIZER_FAMILIES = ("byte-level", "sentencepiece", "unigram", "wordpiece")
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]


def train_tokenizer(family):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghilmnoprstu", k=rng.randint(2, 6))) for _ in range(500)]
    texts = ["{} {}\n{}.".format(*rng.choices(words, k=3)) for _ in range(4000)]
    texts.append(string.printable)
    options = {"vocab_size": 1500, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
    if family == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    elif family == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        is_unigram = family == "unigram"
        tokenizer = Tokenizer(models.Unigram() if is_unigram else models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]
        )
        trainer = (
            trainers.UnigramTrainer(unk_token="<unk>", **options)
            if is_unigram
            else trainers.BpeTrainer(**options)
        )
    tokenizer.train_from_iterator(texts, trainer)
    if family == "sentencepiece":
        # As in Llama 2, the text is not pre-split, so only the merges separate words.
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_model_directory(model_directory, family=None, **config):
    model_directory.mkdir(exist_ok=True)
    if family:
        tokenizer = train_tokenizer(family)
        tokenizer.save(str(model_directory / "tokenizer.json"))
        config = {"vocab_size": tokenizer.get_vocab_size()} | config
    (model_directory / "config.json").write_text(json.dumps(config))
    return str(model_directory)


def make_workload_recipe(model, isl=32, osl=8, streams=4, **benchmark):
    return planned.make_recipe(isl, osl, streams, model=model, benchmark=benchmark)


def make_workload_generator(model, **settings):
    return WorkloadGenerator(make_workload_recipe(model, **settings), accepts_token_ids=True)


def generate_requests(model, round_index=0, **settings):
    return list(
        make_workload_generator(model, **settings).build_round(round_index).generate_requests()
    )


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def count_common_prefix(a, b):
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
