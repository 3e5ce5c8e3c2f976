"""A model's tokenizer, loaded without running remote code."""

from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from harness.errors import InputError
from harness.files import read_text
from harness.models.hub import fetch_model_file, read_model_json
from harness.models.references import split_revision

_LEGACY_TOKENIZER_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt"),
)
_CHUNK_CHARACTERS = 2**16
_MAX_TOKENS_PER_SPLIT = 16


@cache
def load_tokenizer(name: str) -> Tokenizer | None:
    """Return the tokenizer of a hub id, a directory or a tokenizer file, or None if it has none."""
    if Path(name).name in _LEGACY_TOKENIZER_FILES and Path(name).is_file():
        return load_tokenizer(str(Path(name).absolute().parent))
    is_file = Path(name).name == "tokenizer.json" and Path(name).is_file()
    path = Path(name) if is_file else fetch_model_file(name, "tokenizer.json")
    tokenizer = _read_tokenizer(path) if path else _convert_legacy_tokenizer(name)
    if tokenizer is not None:
        # Some files enable truncation or padding, which would change token counts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return tokenizer


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the token ids of `text`, without special tokens such as BOS."""
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids


def decode_single_token(tokenizer: Tokenizer, token: int) -> str:
    """Decode after another token, because SentencePiece drops the first token's leading space."""
    prefix = encode_text(tokenizer, "a")
    text: str = tokenizer.decode([*prefix, token], skip_special_tokens=False)
    return text.removeprefix(tokenizer.decode(prefix, skip_special_tokens=False))


def exceeds_token_count(tokenizer: Tokenizer, text: str, max_tokens: int) -> bool:
    """Return whether `text` is clearly above `max_tokens`, using memory for only one chunk."""
    min_count = 0
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        chunk = text[start : start + _CHUNK_CHARACTERS]
        (encoding,) = tokenizer.encode_batch_fast([chunk], add_special_tokens=False)
        # Splitting a word between two chunks can add tokens.
        min_count += len(encoding) - _MAX_TOKENS_PER_SPLIT
        if min_count > max_tokens:
            return True
    return False


def read_chat_template(model: str) -> Any:
    """Return Jinja text, a list of named templates, or None."""
    if template := read_model_json(model, "tokenizer_config.json").get("chat_template"):
        return template
    path = fetch_model_file(model, "chat_template.jinja")
    return path and read_text(path, limit_mib=1)


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises no more specific type.
        raise InputError(
            f"{path}: not a tokenizer ({error}). Download it again, or upgrade `tokenizers`."
        ) from None


def _convert_legacy_tokenizer(name: str) -> Tokenizer | None:
    if not any(fetch_model_file(name, filename) for filename in _LEGACY_TOKENIZER_FILES):
        return None
    from transformers import AutoTokenizer

    source, revision = split_revision(name)
    try:
        wrapper = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)
    except Exception:  # It needs remote code or another library; token id prompts need neither.
        return None
    return getattr(wrapper, "backend_tokenizer", None)
