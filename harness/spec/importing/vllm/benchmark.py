"""Convert a `vllm bench serve` command to a recipe's workload. Defaults are vLLM's."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from harness.errors import InputError
from harness.redaction.names import split_names
from harness.spec.document import Node
from harness.spec.importing.shell.evaluation import ShellCommand
from harness.spec.importing.vllm.arguments import (
    COUNT,
    Flag,
    UnsupportedCommandError,
    find_local_path,
    has_secret,
    parse_count,
    parse_flags,
    parse_json,
    parse_json_object,
)
from harness.spec.importing.vllm.server import DEFAULT_PORT
from harness.spec.section import MAX_CONCURRENCY

T = TypeVar("T")
LEGACY_PROGRAM = "benchmark_serving.py"
DEFAULT_ISL, DEFAULT_OSL = 1024, 128
# vLLM's documentation and performance CI download this file.
_SHAREGPT_REPOSITORY = "anon8231489123/ShareGPT_Vicuna_unfiltered"
_SHAREGPT_FILE = "ShareGPT_V3_unfiltered_cleaned_split.json"
_ENDPOINTS = {"vllm": "completions", "openai": "completions", "openai-chat": "chat"}
_SAMPLING_FLAGS: dict[str, Callable[[str], float]] = {
    **dict.fromkeys(("temperature", "top-p", "min-p"), float),
    **dict.fromkeys(("frequency-penalty", "presence-penalty", "repetition-penalty"), float),
    **dict.fromkeys(("top-k", "logprobs"), int),
}
_SLO_KEYS = {"ttft": "ttft_ms", "tpot": "tpot_ms", "e2el": "e2e_ms"}
_NEUTRAL_SWITCHES = split_names("""
    append-result disable-shuffle disable-tqdm ignore-eos insecure no-oversample no-stream
    plot-dataset-stats plot-timeline save-detailed save-result skip-chat-template
    skip-tokenizer-init trust-remote-code
""")
_NEUTRAL_FLAGS = split_names("""
    base-url host label metric-percentiles model percentile-metrics port ready-check-timeout-sec
    request-id-prefix result-dir result-filename served-model-name timeline-itl-thresholds
""")
"""These select the server or the output. Each has one value."""
_DATASET_FLAGS = split_names("""
    custom-output-len dataset dataset-path input-len output-len prefix-repetition-num-prefixes
    prefix-repetition-output-len prefix-repetition-prefix-len prefix-repetition-suffix-len
    random-input-len random-output-len random-prefix-len random-range-ratio sharegpt-output-len
    sonnet-input-len sonnet-output-len sonnet-prefix-len spec-bench-output-len
""")
_KNOWN_FLAGS = split_names("""
    backend burstiness dataset-name endpoint extra-body goodput header max-concurrency metadata
    num-prompts num-warmups request-rate seed tokenizer
""").union(_SAMPLING_FLAGS, _NEUTRAL_SWITCHES, _NEUTRAL_FLAGS, _DATASET_FLAGS)


class BenchmarkCommand:
    """A parsed command. `convert_sections` removes each flag that it maps, and notes the others."""

    def __init__(self, command: ShellCommand) -> None:
        self.command = command
        self.notes: list[str] = []
        program, *flags = parse_flags(command.arguments, _KNOWN_FLAGS)
        _reject_values(program._replace(values=program.values[1:]))
        self._flags = {flag.name: flag for flag in flags}
        self._is_legacy = program.values[0].endswith(LEGACY_PROGRAM)
        self._scenario: dict[str, Any] = {}
        self._benchmark: dict[str, Any] = {}

    @property
    def port(self) -> str:
        match = re.search(r":(\d+)(/|$)", self.get_text("base-url"))
        return match[1] if match else self.get_text("port") or DEFAULT_PORT

    def get_text(self, name: str) -> str:
        """Return the flag's value, which may hold unknown text, or '' if the flag is absent."""
        return " ".join(self._flags[name].values) if name in self._flags else ""

    def convert_sections(self) -> dict[str, Node]:
        """Return the `scenario` and `benchmark` sections."""
        self._convert_endpoint()
        self._convert_dataset()
        self._convert_load()
        self._convert_request_fields()
        self._convert_goodput()
        if header_flag := self._flags.pop("header", None):
            self._convert_headers(header_flag)
        if tokenizer := self._pop_value("tokenizer", str, "a tokenizer", ""):
            self._benchmark["tokenizer"] = str(
                find_local_path(tokenizer, self.command) or tokenizer
            )
        for name, flag in self._flags.items():
            if name in _NEUTRAL_SWITCHES:
                _reject_values(flag)
            elif name in _NEUTRAL_FLAGS:
                flag.require_known_tail()
            elif name != "metadata":
                flag.require_known_tail()
                self.notes.append(f"The benchmark's --{name} is not applied.")
        sections = {"scenario": self._scenario, "benchmark": self._benchmark}
        location = self.command.source_location
        return {name: Node.from_data(data, location) for name, data in sections.items()}

    def _pop_value(self, name: str, convert: Callable[[str], T], expected: str, default: T) -> T:
        flag = self._flags.pop(name, None)
        return flag.parse_value(convert, expected) if flag else default

    def _pop_count(self, name: str, default: int) -> int:
        return self._pop_value(name, parse_count, COUNT, default)

    def _pop_integer(self, name: str, default: int) -> int:
        return self._pop_value(name, int, "an integer", default)

    def _convert_endpoint(self) -> None:
        backend = self._pop_value("backend", str, "a backend", "openai")
        path = self._pop_value("endpoint", str, "a path", "/v1/completions")
        if backend not in _ENDPOINTS or not path.rstrip("/").endswith("completions"):
            raise UnsupportedCommandError("only completions and chat requests are supported")
        if "chat/" in path or _ENDPOINTS[backend] == "chat":
            self._benchmark["endpoint"] = "chat"

    def _convert_dataset(self) -> None:
        name = self._pop_value(
            "dataset-name", str, "a name", "sharegpt" if self._is_legacy else "random"
        )
        prefix = name.replace("_", "-")
        default_osl = {"sharegpt": 0, "sonnet": 150, "custom": 256, "spec_bench": 256}
        osl = self._pop_integer(f"{prefix}-output-len", default_osl.get(name, DEFAULT_OSL))
        osl = self._pop_integer("output-len", osl)
        if name == "random":
            isl = self._pop_count("input-len", self._pop_count("random-input-len", DEFAULT_ISL))
            self._set_lengths(isl, osl, self._pop_integer("random-prefix-len", 0))
        elif name == "sonnet":
            isl = self._pop_count("sonnet-input-len", 550)
            prefix_length = self._pop_integer("sonnet-prefix-len", 200)
            self._set_lengths(isl - prefix_length, osl, prefix_length)
            self.notes.append("Synthetic prompts of the same lengths replace the sonnet dataset.")
        elif name == "prefix_repetition" and self._pop_count(f"{prefix}-num-prefixes", 10) == 1:
            isl = self._pop_count(f"{prefix}-suffix-len", 256)
            self._set_lengths(isl, osl, self._pop_integer(f"{prefix}-prefix-len", 256))
        elif name in ("sharegpt", "custom", "spec_bench"):
            self._set_dataset_file(name, osl)
        else:
            raise UnsupportedCommandError(f"--dataset-name {name} has no equivalent")
        for flag_name in _DATASET_FLAGS:  # vLLM ignores the flags of other datasets.
            if flag := self._flags.pop(flag_name, None):
                flag.require_known_tail()

    def _set_lengths(self, isl: int, osl: int, prefix_length: int) -> None:
        """Set the lengths. vLLM's `isl` excludes the prefix, and `target_isl` includes it."""
        self._scenario |= {"target_isl": prefix_length + isl, "target_osl": osl}
        if prefix_length:
            self._benchmark["shared_prefix"] = prefix_length
        if self._is_legacy and self.get_text("random-range-ratio") in ("1", "1.0"):
            return  # Before vLLM 0.8.4, this value selected fixed lengths. It is now invalid.
        ratios = self._pop_value(
            "random-range-ratio", _parse_ratios, "at least 0 and below 1", (0.0, 0.0)
        )
        for key, mean, ratio, offset in zip(
            ("isl_range", "osl_range"), (isl, osl), ratios, (prefix_length, 0), strict=True
        ):
            if ratio:
                bounds = max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio))
                self._benchmark[key] = [offset + bound for bound in bounds]
        if self._is_legacy and any(ratios):
            self.notes.append("--random-range-ratio R is read as lengths within R of the mean.")

    def _set_dataset_file(self, name: str, osl: int) -> None:
        text = self._pop_value(
            "dataset-path", str, "a path", self._pop_value("dataset", str, "a path", "")
        )
        if not text:
            raise UnsupportedCommandError(f"--dataset-name {name} has no --dataset-path")
        path = find_local_path(text, self.command)
        self._benchmark["dataset"] = str(path or text)
        if not path and text.rpartition("/")[2] == _SHAREGPT_FILE:
            self._benchmark["dataset"] = f"hf://datasets/{_SHAREGPT_REPOSITORY}/{_SHAREGPT_FILE}"
            self.notes.append(f"{text} was not found, so it is downloaded from the Hub.")
        elif not path:
            self.notes.append(f"{text} was not found. Download it, or change benchmark.dataset.")
        differences = {
            "shuffle them": "disable-shuffle" not in self._flags,
            "drop long or short ones": name == "sharegpt",
            "repeat them to reach --num-prompts": "no-oversample" not in self._flags,
            "apply the chat template": name != "sharegpt"
            and "endpoint" not in self._benchmark
            and "skip-chat-template" not in self._flags,
            "stop at EOS": "ignore-eos" not in self._flags,
        }
        if actions := ", ".join(action for action, applies in differences.items() if applies):
            self.notes.append(f"The dataset's rows are sent as they are. vLLM would {actions}.")
        if osl > 0:
            self._scenario["target_osl"] = osl
            self.notes.append(f"The output length {osl} applies only to rows without their own.")

    def _convert_load(self) -> None:
        request_count = self._pop_count("num-prompts", 1000)
        concurrency = self._pop_count("max-concurrency", 0)
        rate = self._pop_value("request-rate", float, "a number or inf", math.inf)
        burstiness = self._pop_value("burstiness", float, "a number", 1.0)
        self._benchmark |= {
            "num_requests": request_count,
            "warmup": self._pop_integer("num-warmups", 0),
            "seed": self._pop_integer("seed", 0),
        }
        if rate == math.inf:
            self._scenario["target_concurrency"] = concurrency or min(
                request_count, MAX_CONCURRENCY
            )
            return
        self._benchmark["rate"] = rate
        if concurrency:
            self._benchmark["concurrency"] = concurrency
        if burstiness == math.inf:
            self._benchmark["arrivals"] = "constant"
        elif burstiness != 1:
            self._benchmark |= {"arrivals": "gamma", "burstiness": burstiness}

    def _convert_request_fields(self) -> None:
        # recipebench sends temperature 0, as the legacy script does. vLLM leaves it to the server.
        body: dict[str, Any] = {} if self._is_legacy else {"temperature": None}
        if "endpoint" not in self._benchmark:
            body["repetition_penalty"] = 1.0
        for name, convert in _SAMPLING_FLAGS.items():
            if name in self._flags:
                body[name.replace("-", "_")] = self._pop_value(name, convert, "a number", 0.0)
        if flag := self._flags.pop("extra-body", None):
            body |= flag.parse_value(parse_json_object, "a JSON object")
        for key in [key for key, value in body.items() if has_secret(key, value)]:
            del body[key]
            self.notes.append(f"Not copied (secrets): {key} of --extra-body.")
        self._benchmark["extra_body"] = body

    def _convert_headers(self, header_flag: Flag) -> None:
        for header in header_flag.values:
            if not (match := re.match(r"\s*([\w.-]+)\s*=", header)):
                header_flag._replace(values=[header]).get_known_values()
                header_flag.raise_error("should be followed by NAME=VALUE pairs.")
            variable = "RECIPEBENCH_HEADER_" + re.sub(r"\W", "_", match[1]).upper()
            self._benchmark.setdefault("headers", {})[match[1]] = variable
            self.notes.append(f"The value of header {match[1]} is not copied. Export {variable}.")

    def _convert_goodput(self) -> None:
        if flag := self._flags.pop("goodput", None):
            expected = "pairs such as ttft:500, for ttft, tpot or e2el"
            limits = [flag._replace(values=[value]) for value in flag.values]
            self._benchmark["slo"] = dict(f.parse_value(_parse_limit, expected) for f in limits)
            self.notes.append(
                "--goodput is benchmark.slo: the case fails if fewer requests than "
                "benchmark.slo.attainment meet it."
            )


def _reject_values(flag: Flag) -> None:
    if flag.get_known_values() not in ([], ["true"]):
        name = f"--{flag.name}" if flag.name else "the benchmark command"
        raise InputError(f"{flag.source_location}: {name} is followed by a value without a flag.")


def _parse_ratios(text: str) -> tuple[float, float]:
    data = parse_json(text) if "{" in text else float(text)
    ratios: Any = (
        (data.get("input"), data.get("output")) if isinstance(data, dict) else (data, data)
    )
    if not all(isinstance(ratio, int | float) and 0 <= ratio < 1 for ratio in ratios):
        raise ValueError("out of range")
    return float(ratios[0]), float(ratios[1])


def _parse_limit(text: str) -> tuple[str, float]:
    metric, _, limit = text.partition(":")
    if metric not in _SLO_KEYS:
        raise ValueError("unknown metric")
    return _SLO_KEYS[metric], float(limit)
