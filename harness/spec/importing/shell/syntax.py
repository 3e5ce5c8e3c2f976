"""Parse tokens into statements. Conditions are not evaluated, so all of them are `Branches`."""

import re
from collections import deque
from typing import NamedTuple, NoReturn

from harness.errors import InputError
from harness.redaction.names import split_names
from harness.spec.importing.shell.tokens import Token

ASSIGNMENT = re.compile(r"(?s)([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=(.*)")
"""The groups are the name, a subscript, `+` and the value."""
_SEPARATORS = ("\n", ";", "&")
_CASE_ENDS = (";;", ";&", ";;&", "esac")
# After these, `&&` stops on an error. After any other command, it tests a condition.
_SETUP_COMMANDS = split_names(". cd conda echo export kill mkdir pip pkill rm sleep source uv")


class SimpleCommand(NamedTuple):
    words: list[Token]
    redirections: list[tuple[str, Token]]


class ForLoop(NamedTuple):
    variable: Token
    words: list[Token]
    body: list["Statement"]


class Branches(NamedTuple):
    """Each body may or may not run, and in a loop any number of times."""

    bodies: list[list["Statement"]]
    is_loop: bool = False


class Group(NamedTuple):
    body: list["Statement"]
    is_subshell: bool = False


class Function(NamedTuple):
    name: str
    body: "Statement"


Statement = SimpleCommand | ForLoop | Branches | Group | Function


def parse_statements(tokens: list[Token]) -> list[Statement]:
    return _Parser(tokens).parse_list("") if tokens else []


class _Parser:
    def __init__(self, tokens: list[Token]) -> None:
        self._tokens = deque([*tokens, Token("operator", "", tokens[-1].source_location)])
        self._jump_count = 0
        """The `break` and `continue` commands in the open loops. They make a body conditional."""

    def parse_list(self, *terminators: str) -> list[Statement]:
        """Parse up to one of `terminators`, which is not consumed. The file ends with ''."""
        statements = []
        while self._skip_tokens(*_SEPARATORS) not in terminators:
            statements.append(statement := self._parse_pipeline())
            is_conditional = False
            while operator := self._accept_token("&&", "||"):
                is_conditional |= operator == "||" or not _is_setup_command(statement)
                self._skip_tokens("\n")
                statement = self._parse_pipeline()
                statements.append(Branches([[statement]]) if is_conditional else statement)
        return statements

    def _parse_pipeline(self) -> Statement:
        self._skip_tokens("!", "time")
        statements = [self._parse_statement()]
        while self._accept_token("|", "|&"):
            self._skip_tokens("\n")
            statements.append(self._parse_statement())
        return Group(statements, is_subshell=True) if statements[1:] else statements[0]

    def _parse_statement(self) -> Statement:
        statement: Statement
        match self._accept_token("if", "while", "until", "for", "case", "function", "{", "("):
            case "if":
                statement = self._parse_if()
            case "while" | "until":
                jump_count = self._jump_count
                statement = Branches([self.parse_list("do") + self._parse_loop_body()], True)
                self._jump_count = jump_count
            case "for":
                statement = self._parse_for()
            case "case":
                statement = self._parse_case()
            case "function":
                return self._parse_function(self._pop_word())
            case "{":
                statement = Group(self._parse_through("}"))
            case "(":
                statement = Group(self._parse_through(")"), is_subshell=True)
            case _:
                command = self._parse_simple_command()
                if not any(command):
                    self._raise_syntax_error()
                self._jump_count += any(w.text in ("break", "continue") for w in command.words[:1])
                if len(command.words) == 1 and self._tokens[0].text == "(":
                    return self._parse_function(command.words[0])
                return command
        while self._tokens[0].kind == "redirection":
            self._tokens.popleft()
            self._pop_word()
        return statement

    def _parse_simple_command(self) -> SimpleCommand:
        command = SimpleCommand([], [])
        while self._tokens[0].kind != "operator":
            if (token := self._tokens.popleft()).kind == "word":
                command.words.append(token)
            else:
                command.redirections.append((token.text, self._pop_word()))
        return command

    def _parse_if(self) -> Branches:
        bodies, keyword = [], "if"
        while keyword != "fi":
            condition = [] if keyword == "else" else self._parse_through("then")
            bodies.append(condition + self.parse_list("elif", "else", "fi"))
            keyword = self._tokens.popleft().text
        return Branches(bodies)

    def _parse_for(self) -> Statement:
        variable = self._pop_word()
        if variable.text.startswith("(("):
            return Branches([[SimpleCommand([variable], []), *self._parse_loop_body()]], True)
        words = [variable._replace(text='"$@"')]
        if self._accept_token("in"):
            words = self._parse_simple_command().words
        jump_count = self._jump_count
        body = self._parse_loop_body()
        has_jump, self._jump_count = self._jump_count > jump_count, jump_count
        return ForLoop(variable, words, [Branches([body])] if has_jump else body)

    def _parse_loop_body(self) -> list[Statement]:
        self._skip_tokens(*_SEPARATORS)
        if not self._accept_token("do"):
            self._raise_syntax_error()
        return self._parse_through("done")

    def _parse_case(self) -> Branches:
        bodies = []
        while self._skip_tokens("\n", *_CASE_ENDS[:-1]) != "esac":
            while not self._accept_token(")"):
                self._skip_tokens("\n", "(", "|")
                self._pop_word()
            bodies.append(self.parse_list(*_CASE_ENDS))
        self._tokens.popleft()
        return Branches(bodies)

    def _parse_function(self, name: Token) -> Function:
        if self._accept_token("(") and not self._accept_token(")"):
            self._raise_syntax_error()
        self._skip_tokens("\n")
        return Function(name.text, self._parse_statement())

    def _parse_through(self, terminator: str) -> list[Statement]:
        statements = self.parse_list(terminator)
        self._tokens.popleft()
        return statements

    def _accept_token(self, *texts: str) -> str | None:
        return self._tokens.popleft().text if self._tokens[0].text in texts else None

    def _skip_tokens(self, *texts: str) -> str:
        """Consume any of `texts`, and return the next token's text."""
        while self._accept_token(*texts):
            pass
        return self._tokens[0].text

    def _pop_word(self) -> Token:
        if self._tokens[0].kind != "word":
            self._raise_syntax_error()
        return self._tokens.popleft()

    def _raise_syntax_error(self) -> NoReturn:
        kind, text, location, _ = self._tokens[0]
        found = kind if kind == "word" else repr(text) if text else "end of file"
        raise InputError(f"{location}: unexpected {found}. Check the script with `bash -n`.")


def _is_setup_command(statement: Statement) -> bool:
    if not (isinstance(statement, SimpleCommand) and statement.words):
        return False
    is_assignment = all(ASSIGNMENT.match(word.text) for word in statement.words)
    return is_assignment or statement.words[0].text in _SETUP_COMMANDS
