"""The prompts of the output check, and their selection for a case.

A stored output is identified by its prompt's text, so an edited prompt has no reference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

from harness.load.encoding import ApiKind
from harness.results.series import compute_digest

COMPARED_TOKEN_COUNT = 8

_SHORT_TEXTS = {
    "weekdays": "The days of the week are Monday, Tuesday,",
    "bridge": "The old bridge was closed for repairs, so the farmers had to",
    "oceans": "The five oceans of the world are the Pacific, the",
    "boiling": "Water boils at a lower temperature on a mountain because",
    "bread": "To bake a loaf of bread, first mix the flour with",
    "planets": "In order from the Sun, the planets are Mercury,",
    "letter": "Dear Professor Hart,\n\nI am writing to ask whether",
}
_KEEPERS_AND_LOCATIONS = (
    ("Martha", "under the blue bucket by the north door of the shed"),
    ("Oliver", "inside a green teapot on the top shelf of the pantry"),
    ("Ingrid", "behind the loose brick at the foot of the stairs"),
    ("Samuel", "in an old boot beside the kitchen stove all winter"),
)
_WEATHER = ("fog covered the bay", "it rained until noon", "the sea was calm", "a gale blew")
_VESSELS = ("a ferry", "two trawlers", "a red tanker", "the mail boat", "three yachts")
_TASKS = ("cleaned the lens", "painted the rail", "ordered more oil")
_DAY_COUNTS = sorted(factor << power for factor in (2, 3) for power in range(11))
"""The lengths of the logbooks, at about 22 tokens for each day."""
_MIN_LONG_PROMPT_TOKENS = 128
_MIN_REQUEST_COUNT = 4
_MAX_OUTPUT_TOKENS = 64
_CASE_REQUESTS_PER_LONG_PROMPT = 16


class Prompt(NamedTuple):
    name: str
    text: str
    api: ApiKind

    @property
    def id(self) -> str:
        return f"{self.name}-{compute_digest(self.api, self.text)[:8]}"


@dataclass(frozen=True)
class PromptLimits:
    """What a case sends, and what its server accepts."""

    concurrency: int
    request_count: int
    mean_input_tokens: float
    context_tokens: int
    """For the prompt's text and the output."""
    chunk_tokens: int | None = None
    """The most prompt tokens of one step; None if unknown."""
    max_input_tokens: int | None = None

    @property
    def output_tokens(self) -> int:
        """More at a high concurrency, so that the first request is running when the last starts."""
        return max(COMPARED_TOKEN_COUNT, min(self.concurrency // 4, _MAX_OUTPUT_TOKENS))

    def accepts_length(self, input_tokens: int) -> bool:
        fits_context = input_tokens + self.output_tokens <= self.context_tokens
        return fits_context and input_tokens <= (self.max_input_tokens or input_tokens)


def select_prompts(
    limits: PromptLimits,
    count_tokens: Callable[[str], int],
    api: ApiKind,
    user_texts: Sequence[str] = (),
) -> list[Prompt]:
    """Return at least `limits.concurrency` requests, or none if no short prompt fits the context.

    The last repeats the first, so that outputs which are not reproducible can be detected.
    """
    short_prompts = [
        Prompt(name, text, api)
        for name, text in _SHORT_TEXTS.items()
        if limits.accepts_length(count_tokens(text))
    ]
    if not short_prompts:
        return []
    others = [
        Prompt("logbook", text, api)
        for text in _select_logbooks(limits, count_tokens)
        if limits.accepts_length(count_tokens(text))
    ]
    others += [Prompt("user", text, api) for text in user_texts]
    short_count = max(limits.concurrency - len(others), _MIN_REQUEST_COUNT - 1) - 1
    return [*islice(cycle(short_prompts), short_count), *others, short_prompts[0]]


def _select_logbooks(limits: PromptLimits, count_tokens: Callable[[str], int]) -> Iterator[str]:
    """Yield prompts of the case's length that exceed a prefill chunk together, and one that does.

    Their length does not depend on the chunk, so that another chunk size still has a reference.
    """
    lengths = {}
    max_tokens = max(limits.mean_input_tokens, _MIN_LONG_PROMPT_TOKENS)
    for day_count in _DAY_COUNTS:
        length = count_tokens(_write_logbook(day_count))
        if not limits.accepts_length(length):
            break
        lengths[day_count] = length
        if length > max(max_tokens, limits.chunk_tokens or 0):
            break
    if not lengths:
        return
    day_count = max((days for days in lengths if lengths[days] <= max_tokens), default=min(lengths))
    crossing_count = (limits.chunk_tokens or 0) // lengths[day_count] + 1
    affordable_count = limits.request_count // _CASE_REQUESTS_PER_LONG_PROMPT
    for variant in range(max(1, min(crossing_count, affordable_count, limits.concurrency // 2))):
        yield _write_logbook(day_count, variant)
    crossing = [days for days in lengths if lengths[days] > (limits.chunk_tokens or 0)]
    if crossing and crossing[0] > day_count:
        yield _write_logbook(crossing[0])


def _write_logbook(day_count: int, variant: int = 0) -> str:
    """The end asks for a fact from the start, so the output depends on the whole KV cache."""
    keeper, location = _KEEPERS_AND_LOCATIONS[variant % len(_KEEPERS_AND_LOCATIONS)]
    days = zip(range(1, day_count + 1), cycle(_WEATHER), cycle(_VESSELS), cycle(_TASKS))
    return "\n".join(
        [
            f"{keeper}, the lighthouse keeper, hid the spare key {location}.",
            *(
                f"On day {day}, {weather}, {vessel} passed, and {keeper} {task}."
                for day, weather, vessel, task in days
            ),
            f"As the first line says, {keeper} hid the spare key",
        ]
    )
