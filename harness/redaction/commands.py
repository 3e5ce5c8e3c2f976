"""Apply the allow-list to command lines: an engine's, a run's, and those that reproduce a case."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import pairwise

from harness.redaction.names import is_credential
from harness.redaction.text import HIDDEN, redact_patterns
from harness.redaction.values import AllowList

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*")
_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_VARIABLE_FLAGS = ("-e", "--env", "--setenv", "-x")
_OVERRIDE_FLAGS = re.compile(r"--(perf-)?(baseline-|candidate-)?set")
_COMMAND_FLAGS = re.compile(r"--((perf-)?(baseline|candidate)|build|command)")
_URL = re.compile(r"https?://|[\w.-]+:\d+(/\S*)?$", re.IGNORECASE)
# Flags of container runtimes, launchers and Python. Those of engines are known by their names.
_LAUNCHER_SWITCHES = re.compile(
    r"--(rm|init|privileged|interactive|tty|nv|nvccli|rocm|cleanenv|no-capture-output)|-[itP]+"
)
_LAUNCHER_FLAGS = re.compile(
    r"--(bind|cap-add|container-image|container-mounts|entrypoint|gpus|ipc|mount|name|net|network"
    r"|pid|platform|project|pull|runtime|security-opt|ulimit|volume|workdir)|-[Bmnvw]"
)
_RUN_FLAGS = re.compile(
    r"--(basetemp|case|color|deselect|dist|engine|fact|history|junit-?xml|out|partition|recipe"
    r"|reproduce|resume|rootdir|sbatch|strict|tb|test-list|waives|write"
    r"|bad|budget|good|json|repo|versions"
    r"|(benchmark|perf)-[\w-]+)|-([ckmnpr]|[qsvx]+)"
)
_QUOTED = r"""'([^']*+)'|"([^"]*+)\""""
_SHELL_ARGUMENT = re.compile(rf"""(?:[^\s'"]++|{_QUOTED})+""")


def redact_arguments(arguments: Sequence[str], allow_list: AllowList) -> Iterator[str]:
    """Yield each argument of a command, redacted by the name of the flag that precedes it.

    Redact the recipe with `allow_list` first: its hidden values distinguish the later items of a
    list option from positional arguments.
    """
    is_run = bool(arguments) and arguments[0] in ("pytest", "recipebench")
    flag, is_value = "", False
    for previous, argument in pairwise(["", *arguments]):
        name, equals, value = argument.partition("=")
        is_hidden = argument in allow_list.hidden_option_values or (
            previous == flag and is_credential(flag) and not argument.startswith("--")
        )
        if not is_run and re.match(r"-e\w+=", argument):
            yield "-e" + _redact_value("-e", argument[2:], allow_list, is_run)
        elif _FLAG.fullmatch(name) and not (flag and is_hidden):
            flag = "" if equals or _LAUNCHER_SWITCHES.fullmatch(name) else name
            yield name + equals + (value and _redact_value(name, value, allow_list, is_run))
        else:
            continues_pairs = is_value and "=" in previous and "=" in argument
            is_list_item = is_hidden or continues_pairs or argument.startswith("{")
            is_value = previous == flag or (is_list_item and not _LAUNCHER_FLAGS.fullmatch(flag))
            yield _redact_value(flag if is_value else "", argument, allow_list, is_run)


def format_command(arguments: Sequence[str]) -> str:
    return shlex.join(redact_arguments(arguments, AllowList()))


def redact_command(command: str, allow_list: AllowList) -> str:
    """Redact a shell command, keeping the spelling of every argument that is public."""
    arguments = [_strip_quotes(match[0]) for match in _SHELL_ARGUMENT.finditer(command)]
    pairs = zip(arguments, redact_arguments(arguments, allow_list), strict=True)

    def redact_match(match: re.Match[str]) -> str:
        original, redacted = next(pairs)
        return match[0] if redacted == original else shlex.quote(redacted)

    return _SHELL_ARGUMENT.sub(redact_match, command)


def redact_reproduce_command(command: str, allow_list: AllowList) -> str:
    """Read each hidden override from a shell variable, so that the command still runs."""

    def redact_match(match: re.Match[str]) -> str:
        flag, argument = match[1], _strip_quotes(match[2])
        if flag is None:
            return match[0]
        redacted = _redact_value(flag, argument, allow_list, is_run=True)
        key, _, value = argument.partition("=")
        if flag == "--set" and (redacted != argument or value.strip('"') == HIDDEN):
            return f"--set {format_variable_override(key)}"
        return match[0] if redacted == argument else f"{flag} {shlex.quote(redacted)}"

    return re.sub(rf"(?:(--set|--url) )?({_SHELL_ARGUMENT.pattern})", redact_match, command)


def format_variable_override(key: str) -> str:
    """Return a `KEY=VALUE` argument whose value is a shell variable that must be set."""
    variable = "RECIPEBENCH_" + re.sub(r"\W", "_", key, flags=re.ASCII)
    return f'{shlex.quote(key)}="${{{variable}:?}}"'


def is_url(text: str) -> bool:
    """Tell a server's URL from a command, in an option that takes either."""
    return bool(_URL.match(text.strip()))


def redact_url(url: str) -> str:
    """Redact the value of `--url`, which may have no scheme and be malformed."""
    scheme = match[0] if (match := re.match(r"\w+://", url)) else ""
    _, at_sign, address = url.removeprefix(scheme).rpartition("@")
    if "?" in url.rpartition("@")[0]:  # The at sign may belong to a query value.
        return scheme + HIDDEN
    address = redact_patterns(f"://{''.join(address.split())}").removeprefix("://")
    return scheme + (at_sign and f"{HIDDEN}@") + re.sub(r"#.*", f"#{HIDDEN}", address)


def _strip_quotes(argument: str) -> str:
    """`shlex.split` is not used, because it is quadratic in the length of an argument."""
    return re.sub(_QUOTED, r"\1\2", argument)


def _redact_value(flag: str, value: str, allow_list: AllowList, is_run: bool) -> str:
    """`flag` is empty for a positional argument."""
    path = ("engine_options", flag.lstrip("-"))
    if is_run and flag == "--url":
        return redact_url(value)
    if is_run and _COMMAND_FLAGS.fullmatch(flag):
        return redact_url(value) if is_url(value) else redact_command(value, allow_list)
    if is_run and _OVERRIDE_FLAGS.fullmatch(flag) and "=" in value:
        key, _, text = value.partition("=")
        return f"{key}={allow_list.redact((key,), text)}"
    takes_variable = not flag or flag in _VARIABLE_FLAGS
    if takes_variable and (assignment := _ASSIGNMENT.fullmatch(value)):
        return f"{assignment[1]}={allow_list.redact(('env', assignment[1]), assignment[2])}"
    if takes_variable or (_RUN_FLAGS if is_run else _LAUNCHER_FLAGS).fullmatch(flag):
        return allow_list.redact_public_string(path, value)
    return str(allow_list.redact(path, value))
