"""Vocabularies for synthetic prompts: token ids, or single-token words."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from harness.errors import InputError
from harness.models.hub import read_text_config
from harness.models.references import get_model_reference, get_tokenizer_reference
from harness.models.tokenizer import encode_text, load_tokenizer
from harness.spec.recipe import Recipe
from harness.workload.workload import Prompt

_TOKENIZER_HINT = "Set benchmark.tokenizer or --tokenizer to a hub id or directory that has one."
_TOKENIZER_FIELD = "benchmark.tokenizer"


@dataclass(frozen=True)
class Vocabulary:
    tokens: NDArray[Any]
    """Ascending token ids, or words."""

    def __len__(self) -> int:
        return len(self.tokens)

    def build_prompt(self, indices: NDArray[np.int64]) -> Prompt:
        """Return a prompt with exactly one token per index."""
        tokens: list[Any] = self.tokens[indices].tolist()
        return " ".join(tokens) if self.tokens.dtype == object else tokens


def has_model_reference(recipe: Recipe) -> bool:
    """With `benchmark.tokenizer`, `scenario.model` may be only a served model name."""
    return not recipe.benchmark.tokenizer or Path(recipe.scenario.model).exists()


def find_tokenizer(recipe: Recipe) -> Tokenizer | None:
    reference = get_tokenizer_reference(recipe)
    if recipe.benchmark.tokenizer:
        if (tokenizer := load_tokenizer(reference)) is None:
            raise InputError(
                f"benchmark.tokenizer: {recipe.benchmark.tokenizer} has no tokenizer that loads "
                "without remote code. Specify a hub id or directory with a tokenizer.json or a "
                "SentencePiece tokenizer.model.",
                _TOKENIZER_FIELD,
            )
        return tokenizer
    try:
        return load_tokenizer(reference)
    except InputError as error:
        message = f"{error} Prompt generation needs its tokenizer. {_TOKENIZER_HINT}"
        raise InputError(message, error.field_path or _TOKENIZER_FIELD) from None


def require_tokenizer(recipe: Recipe) -> Tokenizer:
    if (tokenizer := find_tokenizer(recipe)) is None:
        message = f"Text prompts need a tokenizer, and {recipe.scenario.model} has none."
        raise InputError(f"{message} {_TOKENIZER_HINT}", _TOKENIZER_FIELD)
    return tokenizer


def get_vocab_size(recipe: Recipe) -> int:
    """Return the model's highest valid token id plus one."""
    if isinstance(size := _read_model_config(recipe).get("vocab_size"), int):
        return size
    if (tokenizer := find_tokenizer(recipe)) is None:
        raise InputError(
            f"{recipe.scenario.model} has neither a tokenizer nor a vocab_size in a config.json, "
            f"so no prompts can be generated for it. {_TOKENIZER_HINT}",
            _TOKENIZER_FIELD,
        )
    return int(tokenizer.get_vocab_size())


def build_id_vocabulary(recipe: Recipe) -> Vocabulary:
    """Build a vocabulary of all non-special token ids that the model accepts."""
    tokenizer = find_tokenizer(recipe)
    size, special_ids = get_vocab_size(recipe), set(_iter_special_ids(_read_model_config(recipe)))
    if tokenizer is not None:
        size = min(size, tokenizer.get_vocab_size(with_added_tokens=False))
        special_ids |= set(tokenizer.get_added_tokens_decoder())
    ids = np.arange(size)
    regular_ids = ids[~np.isin(ids, list(special_ids))]
    if len(regular_ids) < 2:
        raise InputError(f"{recipe.scenario.model} needs 2 or more non-special tokens.")
    return Vocabulary(regular_ids)


def build_word_vocabulary(recipe: Recipe) -> Vocabulary:
    tokenizer = require_tokenizer(recipe)
    words = _find_single_token_words(tokenizer)
    if len(words) < 2 or len(encode_text(tokenizer, " ".join(words))) != len(words):
        raise InputError(
            f"The tokenizer of {get_tokenizer_reference(recipe)} does not encode words as single "
            "tokens, so text of an exact length cannot be generated. Send token ids to the "
            "completions endpoint instead (benchmark.prompts: ids).",
            "benchmark.prompts",
        )
    return Vocabulary(np.array(words, dtype=object))


@lru_cache(maxsize=4)
def _find_single_token_words(tokenizer: Tokenizer) -> list[str]:
    """Return words that are one token at the start of a text, after a space and after a newline.

    Tokens do not span a space between words, so any n of these words joined by spaces are n tokens,
    at any position in a chat template. No prompt needs a length correction.
    """
    entries = tokenizer.get_vocab(with_added_tokens=False)
    candidates = sorted(entry for entry in entries if entry.isascii() and entry.isalnum())
    texts = [f"{word} {word}\n{word}" for word in candidates]
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    # A newline is one token in some tokenizers and none in others.
    min_length = min(map(len, encodings), default=0)
    special_ids = set(tokenizer.get_added_tokens_decoder())
    words_by_id = {
        encoding.ids[0]: word
        for word, encoding in zip(candidates, encodings, strict=True)
        if len(encoding) == min_length > 0 and special_ids.isdisjoint(encoding.ids[:2])
    }
    return list(words_by_id.values())


def _read_model_config(recipe: Recipe) -> dict[str, Any]:
    return read_text_config(get_model_reference(recipe)) if has_model_reference(recipe) else {}


def _iter_special_ids(config: dict[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if key.endswith(("_token_id", "_token_ids", "_token_index")):
            ids = value if isinstance(value, list) else [value]
            yield from (token_id for token_id in ids if isinstance(token_id, int))
