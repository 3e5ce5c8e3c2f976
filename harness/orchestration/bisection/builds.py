"""Check out and build a revision, outside the user's working tree."""

import logging
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.engines.diagnostics import format_failure
from harness.engines.launch import resolve_command_paths
from harness.engines.process import ProcessTree
from harness.errors import EngineError, InputError
from harness.files import write_text
from harness.orchestration.bisection.revisions import Revision, build_git_env, run_git
from harness.redaction.commands import redact_command
from harness.redaction.text import Redactor
from harness.redaction.values import AllowList
from harness.results.store import format_file_name
from harness.spec.case import Build

logger = logging.getLogger(__name__)

CHECKOUT_PLACEHOLDER, COMMIT_PLACEHOLDER = "<checkout>", "<commit>"
_PLACEHOLDER = re.compile(f"{CHECKOUT_PLACEHOLDER}|{COMMIT_PLACEHOLDER}")
_POLL_INTERVAL_S = 0.5


@dataclass(frozen=True)
class BuildConfig:
    repository: Path | None
    """None for `--versions`, whose checkouts are empty directories."""
    command_prefix: tuple[str, ...]
    build_command: str | None
    """Run by `sh`."""
    timeout_s: float

    def __post_init__(self) -> None:
        commands = " ".join([*self.command_prefix, self.build_command or ""])
        if not (self.uses_checkout or COMMIT_PLACEHOLDER in commands):
            example = "sh <checkout>/serve.sh" if self.repository else "envs/<commit>/bin/vllm"
            raise InputError(
                f"The engine's command would be the same for every revision. Pass one that is not, "
                f"such as --command '{example}', or a --build command that installs the revision."
            )

    @property
    def uses_checkout(self) -> bool:
        is_used = self.build_command or CHECKOUT_PLACEHOLDER in "".join(self.command_prefix)
        return bool(self.repository and is_used)

    @property
    def has_shared_install(self) -> bool:
        """Whether every revision has the same command, so that a build replaces the last one."""
        return not any(map(_PLACEHOLDER.search, self.command_prefix))


def add_checkout_placeholders(command_prefix: Sequence[str], repository: Path) -> tuple[str, ...]:
    """Point a configured command at the checkout, where it names a tracked file or module."""

    def is_tracked(path: Path) -> bool:
        if not path.resolve().is_relative_to(repository):
            return False
        return bool(run_git(repository, "ls-files", "--", f":(literal){path.resolve()}"))

    def replace_path(match: re.Match[str]) -> str:
        if not is_tracked(path := Path(match[0])):
            return match[0]
        return str(CHECKOUT_PLACEHOLDER / path.resolve().relative_to(repository))

    prefix = tuple(re.sub(r"(?<![^=:])/[^:]*", replace_path, text) for text in command_prefix)
    if prefix[1:2] == ("-m",) and is_tracked(repository / prefix[2].partition(".")[0]):
        return "env", f"PYTHONPATH={CHECKOUT_PLACEHOLDER}", *prefix
    return prefix


@dataclass
class RevisionBuilder:
    config: BuildConfig
    directory: Path
    """Holds a checkout for each revision. They outlive an interruption."""
    log_directory: Path
    check_deadline: Callable[[], None]
    _installed: Revision | None = None

    def install_revision(self, revision: Revision) -> None:
        """Build `revision` unless its build is current. Raise EngineError if that fails."""
        checkout, config = self._get_checkout(revision), self.config
        if is_new := not (marker := checkout.with_suffix(".built")).exists():
            self._create_checkout(revision, checkout)
        is_replaced = config.has_shared_install and revision != self._installed
        if config.build_command and (is_new or is_replaced):
            self._installed = None
            self._run_build(config.build_command, revision)
        write_text(marker, "")
        self._installed = revision

    def get_build(self, revision: Revision) -> Build:
        command = [self._fill_placeholders(text, revision) for text in self.config.command_prefix]
        return Build(resolve_command_paths(command, Path.cwd()), revision.id)

    def remove_checkouts(self, retained: Collection[Revision] = ()) -> None:
        other_paths = set(self.directory.glob("*/")) - set(map(self._get_checkout, retained))
        for path in other_paths if retained else [self.directory]:
            shutil.rmtree(path, ignore_errors=True)

    def _get_checkout(self, revision: Revision) -> Path:
        return self.directory / format_file_name(revision.short_id)

    def _fill_placeholders(
        self, text: str, revision: Revision, quote: Callable[[str], str] = str
    ) -> str:
        checkout = str(self._get_checkout(revision))
        values = {CHECKOUT_PLACEHOLDER: checkout, COMMIT_PLACEHOLDER: revision.id}
        return _PLACEHOLDER.sub(lambda match: quote(values[match[0]]), text)

    def _create_checkout(self, revision: Revision, checkout: Path) -> None:
        """Clone, because `git worktree` would register the checkout in the user's repository."""
        shutil.rmtree(checkout, ignore_errors=True)
        checkout.mkdir(parents=True)
        if self.config.uses_checkout:
            source = str(self.config.repository)
            run_git(checkout, "clone", "--shared", "--no-checkout", source, ".")
            run_git(checkout, "checkout", "--detach", revision.id)

    def _run_build(self, template: str, revision: Revision) -> None:
        logger.info("Building %s", revision.short_id)
        directory = self._get_checkout(revision) if self.config.repository else Path.cwd()
        script = self._fill_placeholders(template, revision, shlex.quote)
        # The reaper ends the build's processes with ours, and deletes its own directory.
        command = ["/bin/sh", "-c", 'cd "$0" && exec /bin/sh -c "$1"', str(directory), script]
        temporary_directory = Path(tempfile.mkdtemp(prefix="recipebench-build-"))
        process_tree = ProcessTree(command, build_git_env(), temporary_directory)
        redact_command(template, allow_list := AllowList())
        log, redact = process_tree.log, Redactor(allow_list.hidden_values).redact
        try:
            outcome = self._wait_for_build(process_tree)
        finally:
            process_tree.stop_processes()
            log_path = self.log_directory / f"{format_file_name(revision.short_id)}.log"
            write_text(log_path, log.read_excerpt(0, log.size, redact))
        if outcome != "exited with status 0":
            hint = "Check --build."
            message = format_failure(f"The build {outcome}", log.read_tail(redact), hint, redact)
            raise EngineError(f"{message}\nThe whole log: {log_path}")

    def _wait_for_build(self, process_tree: ProcessTree) -> str:
        deadline_s = time.monotonic() + self.config.timeout_s
        while not (exit_reason := process_tree.get_exit_reason(_POLL_INTERVAL_S)):
            self.check_deadline()
            if time.monotonic() > deadline_s:
                return f"did not end within --build-timeout {self.config.timeout_s / 60:g}"
        return exit_reason
