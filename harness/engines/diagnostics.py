"""Diagnose a server's failure from its log."""

import re
from collections.abc import Callable

_TAIL_LINES = 20
_MAX_SEARCH_LINES = 1000
_MAX_LINE_LENGTH = 300
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

# The first match wins, because a specific error often causes a more generic one.
_CAUSE_PATTERNS = (
    (
        r"unrecognized arguments?|no such option|invalid argument: -|unknown (argument|option|flag)"
        r"|invalid choice|ambiguous option|got (an )?(invalid|unexpected keyword) argument",
        "an unknown flag or value. Check engine_options, and the engine's version",
    ),
    (
        r"GatedRepoError|gated repo|Access to model \S+ is restricted",
        "a gated model. Accept its licence on Hugging Face, and set HF_TOKEN",
    ),
    (
        r"RepositoryNotFoundError|is not a valid model identifier|Invalid repository ID",
        "an unknown model. Check scenario.model, and set HF_TOKEN if it is private",
    ),
    (
        r"out of memory|OutOfMemoryError|\bMemoryError|std::bad_alloc|can(no|')t allocate memory"
        r"|failed to allocate|No available memory for the cache|not enough memory"
        r"|larger than the available KV cache|less than desired GPU memory|Allocation failed",
        "out of memory. Lower max_batch_size, max_seq_len or the KV cache fraction, or use more "
        "GPUs; `recipebench fit` shows what fits",
    ),
    (
        r"trust[_-]remote[_-]code=True`? (to|in) ",
        "the model has custom code. Review it, then set llm_api_options.trust_remote_code",
    ),
    (
        r"address already in use|couldn't bind",
        "a required port is in use. Run the case again",
    ),
    (
        r"^ModuleNotFoundError|python[\d.]*: No module named|: (command )?not found$"
        r"|Missing dependencies for",
        "a dependency is not installed. {install_hint}",
    ),
)
_SIGKILL_CAUSE = "SIGKILL usually comes from the kernel, when the machine is out of memory"


def format_failure(summary: str, log: str, install_hint: str, redact: Callable[[str], str]) -> str:
    """Return `summary` and the cause on one line, followed by the relevant lines of `log`."""
    lines = [line.rstrip() for line in _ANSI_ESCAPE.sub("", log).splitlines() if line.strip()]
    tail = lines[-_TAIL_LINES:]
    cause, evidence = _find_cause(lines[-_MAX_SEARCH_LINES:])
    if re.search(r"signal 9\b|status 137\b", summary):
        cause, evidence = _SIGKILL_CAUSE, None
    if evidence and evidence not in tail:
        tail = [evidence, "...", *tail]
    heading = f"{summary}: {cause.format(install_hint=install_hint)}" if cause else summary
    text = "".join(f"\n  {line[:_MAX_LINE_LENGTH]}" for line in map(redact, tail))
    return f"{heading.rstrip('.')}.\n" + (f"Its log ends:{text}" if tail else "Its log is empty.")


def _find_cause(lines: list[str]) -> tuple[str | None, str | None]:
    # WARNING and INFO lines mention errors that are hypothetical or were handled.
    error_lines = [line for line in lines if not re.search(r"\b(WARNING|INFO)\b", line)]
    for pattern, cause in _CAUSE_PATTERNS:
        if evidence := next(filter(re.compile(pattern, re.IGNORECASE).search, error_lines), None):
            return cause, evidence
    return None, None
