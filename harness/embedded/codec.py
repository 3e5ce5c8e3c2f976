"""Conversion between text and token ids. A model with dummy weights may have no tokenizer."""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers.decoders import DecodeStream

from harness.errors import InputError
from harness.models.hub import read_config, read_model_json
from harness.models.tokenizer import decode_single_token, load_tokenizer, read_chat_template


class TextCodec:
    def __init__(self, model: str) -> None:
        self.model = model
        self.tokenizer = load_tokenizer(model)
        config = read_config(model) | read_model_json(model, "generation_config.json")
        eos = config.get("eos_token_id")
        self.eos_tokens = frozenset([eos] if isinstance(eos, int) else eos or ())

    def encode_text(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self.tokenizer is None:
            raise InputError(f"{self.model} has no tokenizer. Send the prompt as token ids.")
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self._chat_template.render(messages=messages, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(f"The chat template of {self.model} failed: {error}") from None
        return self.encode_text(text, add_special_tokens=False)

    def decode_token(self, token: int) -> str:
        return decode_single_token(self.tokenizer, token) if self.tokenizer else f" {token}"

    def create_decoder(self) -> Callable[[int], str]:
        """Return a function from the next token to its text, empty if a character is incomplete."""
        tokenizer, stream = self.tokenizer, DecodeStream(skip_special_tokens=True)

        def decode_token(token: int) -> str:
            nonlocal stream
            if tokenizer is None:
                return f" {token}"
            try:
                return stream.step(tokenizer, token) or ""
            except Exception:  # tokenizers raises a plain Exception if a token alters prior text.
                stream = DecodeStream(skip_special_tokens=True)
                return stream.step(tokenizer, token) or ""

        return decode_token

    @cached_property
    def _chat_template(self) -> Template:
        source = read_chat_template(self.model)
        if not isinstance(source, str):
            raise InputError(f"{self.model} has no chat template. Use /v1/completions.")
        variables = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in read_model_json(self.model, "tokenizer_config.json").items()
            if name.endswith("_token") and token
        }
        variables["raise_exception"] = _raise_template_error
        variables["strftime_now"] = datetime.now().strftime
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return environment.from_string(source, globals=variables)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)
