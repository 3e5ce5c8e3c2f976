"""Greedy generation with transformers, as a reference for an engine's output."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

from harness.errors import InputError
from harness.models.references import split_revision
from harness.models.tokenizer import decode_single_token


class GeneratedPosition(NamedTuple):
    token: str
    alternatives: list[tuple[str, float]]
    """The most probable tokens and their log-probabilities."""


class ReferenceModel:
    name = f"transformers {transformers.__version__}"

    def __init__(self, model: str, dtype: str, device: str, trust_remote_code: bool) -> None:
        source, revision = split_revision(model)
        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            target = torch.empty(0, device=device).device
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **options)
            network: Any = transformers.AutoModelForCausalLM.from_pretrained(
                source, dtype=dtype, **options
            )
            self._network = network.to(target)
        except Exception as error:  # transformers and torch raise many types for one bad input.
            raise InputError(f"{self.name} cannot load {model} on {device}: {error}") from None

    @torch.inference_mode()
    def generate_tokens(
        self, prompt: str, *, is_chat: bool, token_count: int, alternative_count: int
    ) -> Iterator[GeneratedPosition]:
        if is_chat:
            messages = [{"role": "user", "content": prompt}]
            prompt = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        token_ids = self._tokenizer.encode(prompt, add_special_tokens=not is_chat)
        inputs = torch.tensor([token_ids], device=self._network.device)
        generation = self._network.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=token_count,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        decode_token = partial(decode_single_token, self._tokenizer.backend_tokenizer)
        new_tokens = generation.sequences[0, len(token_ids) :].tolist()
        for token, logits in zip(new_tokens, generation.logits, strict=True):
            if token == self._tokenizer.eos_token_id:
                return  # Engines differ in what they generate instead of the end of a text.
            logprobs, indices = logits[0].float().log_softmax(-1).topk(alternative_count)
            alternatives = zip(map(decode_token, indices.tolist()), logprobs.tolist(), strict=True)
            yield GeneratedPosition(decode_token(token), list(alternatives))
