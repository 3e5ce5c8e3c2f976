"""The limit on a request's prompt plus output tokens."""

from typing import NamedTuple

from harness.errors import InputError


class ContextLimit(NamedTuple):
    length: int
    source: str
    """What has this context: a model's name, or "the server"."""

    def check_row(self, location: str, input_tokens: int, output_tokens: int) -> None:
        if (token_count := input_tokens + output_tokens) > self.length:
            raise InputError(
                f"{location}: this request takes {token_count} tokens (ISL {input_tokens}, OSL "
                f"{output_tokens}), but the context length of {self.source} is {self.length}. "
                "Remove the longer rows, end before this one with benchmark.num_requests, or use "
                "a longer context."
            )
