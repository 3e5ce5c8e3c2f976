"""Follow a script's variables, loops and functions, and collect the commands that it would run."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError
from harness.files import read_text
from harness.spec.importing.shell.expansion import Expander
from harness.spec.importing.shell.syntax import (
    ASSIGNMENT,
    Branches,
    ForLoop,
    Function,
    Group,
    SimpleCommand,
    Statement,
    parse_statements,
)
from harness.spec.importing.shell.tokens import Token, split_tokens
from harness.spec.importing.shell.unknown import find_unknown_reason, make_unknown

MAX_SCRIPT_MIB = 1
_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_ARITHMETIC_TARGET = re.compile(r"\b([A-Za-z_]\w*+)\s*+(?:[-+*/%]?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)")


class Argument(NamedTuple):
    text: str
    source_location: str


class ShellCommand(NamedTuple):
    arguments: list[Argument]
    env: dict[str, str]
    directory: Path = Path()
    files: dict[Path, str] = {}
    """The here-documents that the script has written so far, by absolute path."""
    branch: tuple[object, ...] = ()
    """Identifies each conditional branch that encloses the command."""

    @property
    def source_location(self) -> str:
        return self.arguments[0].source_location


class _ControlTransfer(Exception):
    """An `exit`, `return`, `break` or `continue`, whose name is the argument."""


def list_commands(text: str, parent: ShellCommand) -> list[ShellCommand]:
    """Return the commands of a script that begins at the location of `parent`, and inherits it."""
    evaluator = _Evaluator(parent)
    try:
        with _catch_transfer("exit", "return", "break", "continue"):
            evaluator.evaluate_text(text, parent.source_location)
    except RecursionError:
        raise InputError(f"{parent.source_location}: the script is nested too deeply.") from None
    except ValueError as error:  # From a here-document, which the tokenizer does not check.
        raise InputError(f"{parent.source_location}: {error}.") from None
    return evaluator.commands


@contextmanager
def _catch_transfer(*names: str) -> Iterator[None]:
    try:
        yield
    except _ControlTransfer as transfer:
        if transfer.args[0] not in names:
            raise


def _split_text(text: str, location: str) -> list[Token]:
    source, _, line = location.rpartition(":")
    return split_tokens(text, source, int(line))


class _Evaluator(Expander):
    def __init__(self, parent: ShellCommand) -> None:
        super().__init__()
        self.commands: list[ShellCommand] = []
        self.variables |= {name: [value] for name, value in parent.env.items()}
        self.variables["PWD"] = [str(parent.directory.absolute())]
        self._exported_names = dict.fromkeys(parent.env)
        self._exports_all = False
        self._files, self._branch = parent.files, parent.branch
        self._functions: dict[str, Statement] = {}
        self._shadowed_variables: dict[str, list[str]] = {}

    def evaluate_text(self, text: str, location: str) -> None:
        self.count_characters(len(text), location)
        text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
        self._evaluate_statements(parse_statements(_split_text(text, location)))

    def _evaluate_statements(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            match statement:
                case SimpleCommand():
                    self._evaluate_command(statement)
                case ForLoop():
                    self._evaluate_for_loop(statement)
                case Branches():
                    self._evaluate_branches(statement)
                case Function(name, body):
                    self._functions[name] = body
                case Group(body, is_subshell=False):
                    self._evaluate_statements(body)
                case Group(body):
                    exported_names = dict(self._exported_names)
                    self._evaluate_in_scope(body)
                    self._exported_names = exported_names

    def _evaluate_in_scope(self, statements: list[Statement]) -> Iterable[str]:
        """Evaluate `statements`, undo their assignments and return the names that they change."""
        self.variables = self.variables.new_child()
        with _catch_transfer("exit", "return", "break", "continue"):
            self._evaluate_statements(statements)
        scope, self.variables = self.variables.maps[0], self.variables.parents
        return [name for name, values in scope.items() if values != self.variables.get(name, [])]

    def _evaluate_branches(self, branches: Branches) -> None:
        command_count, outer_branch = len(self.commands), self._branch
        # The first pass over a loop finds the variables that differ between iterations.
        for _ in range(1 + branches.is_loop):
            del self.commands[command_count:]
            reasons = {}
            for body in branches.bodies:
                self._branch = (*outer_branch, object())
                for name in self._evaluate_in_scope(body):
                    reasons[name] = f"${name} is assigned conditionally ({self._locations[name]})"
            self._branch = outer_branch
            self.variables |= {name: [make_unknown(reason)] for name, reason in reasons.items()}

    def _evaluate_for_loop(self, loop: ForLoop) -> None:
        for value in [field for word in loop.words for field in self.expand_fields(word)]:
            self.assign_variable(loop.variable.text, [value])
            if find_unknown_reason(value):
                self._evaluate_branches(Branches([loop.body], is_loop=True))
            else:
                self._evaluate_statements(loop.body)
        self._invalidate_variables([loop.variable.text], "a loop that has ended")

    def _evaluate_command(self, command: SimpleCommand) -> None:
        words = command.words
        count = next((i for i, word in enumerate(words) if not ASSIGNMENT.match(word.text)), None)
        if count is None:
            for word in words:
                self._evaluate_assignment(word)
            return
        assignments, (name, *operands) = words[:count], words[count:]
        if name.text in _DECLARATIONS:
            self._declare_variables(name.text, operands)
            return
        arguments = [
            Argument(field, word.source_location)
            for word in words[count:]
            for field in self.expand_fields(word)
        ]
        if not arguments:
            return
        self._record_here_document(command)
        previous_values = {}
        exported_names = dict(self._exported_names) if assignments else self._exported_names
        for word in assignments:
            variable = word.text.partition("=")[0].rstrip("+")
            previous_values[variable] = self.variables.get(variable, [])
            self._exported_names[self._evaluate_assignment(word)] = None
        try:
            self._dispatch_command(arguments)
        finally:
            self.variables |= previous_values
            self._exported_names = exported_names

    def _dispatch_command(self, arguments: list[Argument]) -> None:
        name, *operands = (argument.text for argument in arguments)
        location = arguments[0].source_location
        if name in self._functions:
            self._call_function(self._functions[name], operands)
        elif name in ("exit", "return", "break", "continue"):
            raise _ControlTransfer(name)
        elif name == "eval":
            self.evaluate_text(" ".join(operands), location)
        elif name in ("source", ".") and (path := self._find_included_file(operands)):
            with _catch_transfer("return"):
                self.evaluate_text(read_text(path, MAX_SCRIPT_MIB), f"{path}:1")
        elif name == "cd" and operands:
            self.assign_variable("PWD", [str(self._directory / operands[-1])])
        elif name == "unset":
            for variable in operands:
                self.assign_variable(variable, [])
        elif name == "shift":
            count = int(operands[0]) if operands and operands[0].isdecimal() else 1
            values = self.variables.get("@", [])
            self.assign_variable(
                "@", values if find_unknown_reason("".join(values[:1])) else values[count:]
            )
        elif name == "set" and operands[:1] == ["--"]:
            self.assign_variable("@", operands[1:])
        elif name == "set" and operands and re.fullmatch(r"[-+]\w*a\w*", operands[0]):
            self._exports_all = operands[0][0] == "-"
        elif name in ("read", "readarray", "mapfile", "getopts"):
            self._invalidate_variables(filter(str.isidentifier, operands), f"`{name}`")
        elif name == "let" or name.startswith("(("):
            targets = _ARITHMETIC_TARGET.findall(" ".join((name, *operands)))
            self._invalidate_variables(map("".join, targets), "an arithmetic command")
        else:
            self.count_characters(len(self._exported_names), location)
            values_by_name = {name: self.variables.get(name) for name in self._exported_names}
            env = {name: values[0] for name, values in values_by_name.items() if values}
            command = ShellCommand(arguments, env, self._directory, self._files, self._branch)
            self.commands.append(command)

    @property
    def _directory(self) -> Path:
        return Path(*self.variables["PWD"])

    def _call_function(self, body: Statement, arguments: list[str]) -> None:
        outer_variables = self._shadowed_variables
        self._shadowed_variables = {"@": self.variables.get("@", [])}
        self.assign_variable("@", arguments)
        try:
            with _catch_transfer("return"):
                self._evaluate_statements([body])
        finally:
            self.variables |= self._shadowed_variables
            self._shadowed_variables = outer_variables

    def _declare_variables(self, keyword: str, words: list[Token]) -> None:
        options = "".join(word.text for word in words if word.text.startswith("-"))
        for word in words:
            is_assignment = ASSIGNMENT.match(word.text)
            for field in [word.text] if is_assignment else self.expand_fields(word):
                name, equals, value = field.partition("=")
                if keyword in ("local", "declare", "typeset"):
                    self._shadowed_variables.setdefault(name, self.variables.get(name, []))
                if "A" in options:
                    self._invalidate_variables([name], "an associative array")
                elif is_assignment:
                    name = self._evaluate_assignment(word)
                elif equals:
                    self.assign_variable(name, [value])
                elif keyword == "export" and find_unknown_reason(name):
                    self.assign_variable(name, [name])
                if keyword == "export" or "x" in options:
                    self._exported_names[name] = None

    def _evaluate_assignment(self, word: Token) -> str:
        """Evaluate `NAME=VALUE`, and return the name."""
        match = ASSIGNMENT.match(word.text)
        assert match
        name, subscript, is_append, text = match.groups()
        previous_values = self.variables.get(name, []) if is_append else []
        value = self.expand_value(word._replace(text="" if text.startswith("(") else text))
        if subscript:
            self._invalidate_variables([name], "an assignment to an array element")
        elif text.startswith("("):
            items = [t for t in _split_text(text[1:-1], word.source_location) if t.kind == "word"]
            self.assign_variable(
                name, previous_values + [f for t in items for f in self.expand_fields(t)]
            )
        else:
            self.assign_variable(name, ["".join(previous_values[:1]) + value])
        if self._exports_all:
            self._exported_names[name] = None
        return name

    def _invalidate_variables(self, names: Iterable[str], cause: str) -> None:
        for name in names:
            self.assign_variable(name, [self.make_unknown(f"${name} is set by {cause}")])

    def _find_included_file(self, operands: list[str]) -> Path | None:
        """Return the script's own file of settings. Environment setup scripts are not read."""
        name = operands[0] if operands else "/"
        path = self._directory / name
        is_local = not Path(name).is_absolute() and path.name != "activate"
        return path if is_local and not find_unknown_reason(str(path)) and path.is_file() else None

    def _record_here_document(self, command: SimpleCommand) -> None:
        """Record the file that `cat > FILE <<EOF` writes."""
        targets = {operator.rstrip("-"): word for operator, word in command.redirections}
        if [word.text for word in command.words] == ["cat"] and targets.keys() == {">", "<<"}:
            path = self._directory / self.expand_value(targets[">"])
            text = self.expand_value(targets["<<"])
            if self._branch:
                text = self.make_unknown("the file is written conditionally")
            self._files = self._files | {path: text}
