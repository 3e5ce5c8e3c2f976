"""Expand a word's quotes, braces, variables and arithmetic."""

import ast
import fnmatch
import operator
import re
from collections import ChainMap
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.errors import InputError
from harness.spec.importing.shell.tokens import Token, find_construct_end
from harness.spec.importing.shell.unknown import find_unknown_reason, make_unknown

MAX_EXPANDED_CHARACTERS = 5_000_000
MIN_WORD_CHARACTERS = 100
"""Each word counts as at least this many, which also bounds loops and function calls."""
_MAX_PATTERN_SUBJECT = 1000

_FIELD_SEPARATOR, _QUOTE_MARKER = "\1", "\2"  # The marker keeps the empty field of "".
_SPECIAL_UNQUOTED, _SPECIAL_QUOTED = re.compile(r"""[\\'"`$]"""), re.compile(r"[\\`$]")
_SIMPLE_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
_PARAMETER = re.compile(r"(?s)([#!]?)(\w+|[@*#?$!-])(?:\[([^]]+)\])?(:?[-=+?]|##?|%%?|//?|$)(.*)")
_BRACES = re.compile(
    r"([^'\"$`\\{]*)\{(?:(\d{1,6})\.\.(\d{1,6})(?:\.\.([1-9]\d{0,5}))?|([^'\"`\\{},]*+,[^'\"`\\{}]*+))\}"
)
_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: int(float(base) ** exponent),
}


class Expander:
    def __init__(self) -> None:
        self.variables: ChainMap[str, list[str]] = ChainMap({"HOME": [str(Path.home())]})
        """A scalar is a list of one value, and an unset variable an empty one. `@` holds `$1`..."""
        self._character_count = 0
        self._location = ""
        self._locations: dict[str, str] = {}
        """The last assignment of each variable."""

    def assign_variable(self, name: str, values: list[str]) -> None:
        self.count_characters(sum(map(len, values)), self._location)
        self.variables[name], self._locations[name] = values, self._location

    def expand_fields(self, word: Token) -> list[str]:
        """Return the arguments that `word` becomes in a command."""
        self._location = word.source_location
        texts = [self._expand_word(text, True) for text in _expand_braces(word.text)]
        fields = _FIELD_SEPARATOR.join(texts).split(_FIELD_SEPARATOR)
        self.count_characters(MIN_WORD_CHARACTERS * len(fields[1:]), word.source_location)
        return [field.replace(_QUOTE_MARKER, "") for field in fields if field]

    def expand_value(self, word: Token) -> str:
        """Return the value of an assignment, or the here-document that `word` delimits."""
        self._location = word.source_location
        if word.here_document is None:
            return _join_fields(self._expand_word(word.text, False))
        if _SPECIAL_UNQUOTED.search(word.text):
            return word.here_document
        return _join_fields(self._expand_text(word.here_document, is_quoted=True))

    def count_characters(self, count: int, location: str) -> None:
        self._character_count += count
        if self._character_count > MAX_EXPANDED_CHARACTERS:
            raise InputError(
                f"{location}: the script expands to more than {MAX_EXPANDED_CHARACTERS:,} "
                f"characters or {MAX_EXPANDED_CHARACTERS // MIN_WORD_CHARACTERS:,} words. Shorten "
                "its loops, or split it."
            )

    def _expand_word(self, text: str, splits_fields: bool) -> str:
        self.count_characters(max(MIN_WORD_CHARACTERS, len(text)), self._location)
        return self._expand_text(
            re.sub(r"^~(?=/|$)", '"${HOME}"', text), splits_fields=splits_fields
        )

    def _expand_text(
        self, text: str, *, is_quoted: bool = False, splits_fields: bool = False
    ) -> str:
        pieces, index = [], 0
        while match := (_SPECIAL_QUOTED if is_quoted else _SPECIAL_UNQUOTED).search(text, index):
            start = match.start()
            pieces.append(text[index:start])
            if variable := _SIMPLE_VARIABLE.match(text, start):
                construct, index = f"${{{variable[1]}}}", variable.end()
            else:
                is_dollar = is_quoted and text.startswith("$'", start)
                index = start + 1 if is_dollar else find_construct_end(text, start)
                construct = text[start:index]
            pieces.append(self._expand_construct(construct, is_quoted, splits_fields))
            self.count_characters(len(pieces[-1]), self._location)
        return "".join(pieces) + text[index:]

    def _expand_construct(self, text: str, is_quoted: bool, splits_fields: bool) -> str:
        if text == "\\\n" or re.fullmatch(r"`\s*#[^`\n]*`", text):  # The second is a comment.
            return ""
        if text[0] == "\\":
            return text if is_quoted and text[1:] not in '$`"\\' else text[1:]
        if text[0] == "'":
            return _QUOTE_MARKER + text[1:-1]
        if text[0] == '"':
            is_array = re.fullmatch(r'"\$(@|\{@\}|\{!?\w+\[@\]\})"', text)
            return ("" if is_array else _QUOTE_MARKER) + self._expand_text(
                text[1:-1], is_quoted=True
            )
        if text.startswith("${"):
            return self._expand_parameter(text[2:-1], is_quoted, splits_fields)
        if text.startswith("$(("):
            return self._evaluate_arithmetic(text[3:-2])
        if text.startswith("$'"):
            escaped_text = text[2:-1].replace("\\n", "\n").replace("\\t", "\t")
            has_escapes = "\\" in escaped_text
            return self.make_unknown("$'...' is not supported") if has_escapes else escaped_text
        return text if text == "$" else self.make_unknown("it uses a command substitution")

    def _expand_parameter(self, text: str, is_quoted: bool, splits_fields: bool) -> str:
        match = _PARAMETER.fullmatch(text)
        if not match or (match[1] == "!" and not match[3]):
            return self.make_unknown("this form of ${...} is not supported")
        prefix, name, subscript, action, operand = match.groups()
        values = self._get_values(name, subscript)
        value = (" " if subscript == "*" or name == "*" else _FIELD_SEPARATOR).join(values)
        if find_unknown_reason(value) and (prefix or action):
            return value
        is_set = bool(value if action.startswith(":") else values)
        if action.endswith("+" if is_set else ("-", "=")):
            value = self._expand_text(operand, splits_fields=splits_fields)
            if action.endswith("="):
                self.assign_variable(name, [_join_fields(value)])
            if '"' in operand or "'" in operand:  # It is already split.
                return value
        elif action.endswith("+"):
            return ""
        elif not is_set and name not in "@*" and not (subscript and name in self.variables):
            return self.make_unknown(f"${name} is not set")
        elif prefix == "#":
            value = str(len(values if subscript in ("@", "*") else value))
        elif prefix == "!":
            value = _FIELD_SEPARATOR.join(map(str, range(len(values))))
        elif action.startswith(("#", "%", "/")):
            value = self._apply_pattern(value, action, operand)
        if not splits_fields:
            return value
        separators = set("".join(self.variables.get("IFS", [])[:1]))
        if separators and any((c in separators) != (c in " \t\n") for c in set(value)):
            return self.make_unknown("splitting at the characters of IFS is not supported")
        return re.sub(r"[ \t\n]+", _FIELD_SEPARATOR, value)

    def _get_values(self, name: str, subscript: str | None) -> list[str]:
        arguments = self.variables.get("@", [])
        values = self.variables.get(name, [])
        if name.isdecimal() and name != "0":
            values, subscript = arguments, f"{name}-1"
        if name in ("@", "*", "#") or subscript in ("@", "*"):
            return [str(len(arguments))] if name == "#" else values if subscript else arguments
        index = self._evaluate_arithmetic(subscript) if subscript else "0"
        unknown_values = [text for text in (index, *values[:1]) if find_unknown_reason(text)]
        return unknown_values[:1] if subscript and unknown_values else values[int(index) :][:1]

    def _apply_pattern(self, value: str, action: str, operand: str) -> str:
        """Apply `${NAME#PATTERN}`, `${NAME%PATTERN}` or `${NAME/TEXT/TEXT}`."""
        parts = re.split(r"(?<!\\)/", operand, maxsplit=1) if "/" in action else [operand]
        pattern, replacement = (_join_fields(self._expand_text(part)) for part in (*parts, "")[:2])
        is_supported = "/" not in action or (pattern and not re.search(r"^[#%]|[*?[]", pattern))
        if not is_supported or find_unknown_reason(pattern) or len(value) > _MAX_PATTERN_SUBJECT:
            return self.make_unknown("this form of ${...} is not supported")
        self.count_characters(len(value) * (10 + len(replacement)), self._location)
        if "/" in action:
            return value.replace(pattern, replacement, 1 if action == "/" else -1)
        splits = [(value[:index], value[index:]) for index in range(len(value) + 1)]
        if "%" in action:
            splits = [(suffix, prefix) for prefix, suffix in reversed(splits)]
        results = [rest for removed, rest in splits if fnmatch.fnmatchcase(removed, pattern)]
        return results[0 if len(action) == 1 else -1] if results else value

    def _evaluate_arithmetic(self, text: str) -> str:
        text = re.sub(r"(?<![\w${])[A-Za-z_]\w*", r"${\g<0>}", text)
        if find_unknown_reason(text := _join_fields(self._expand_text(text))):
            return text
        try:
            return str(_evaluate_integer(ast.parse(text.strip(), mode="eval").body))
        except (SyntaxError, ValueError, ArithmeticError, MemoryError):
            return self.make_unknown("only + - * / % ** of non-negative integers are evaluated")

    def make_unknown(self, reason: str) -> str:
        return make_unknown(f"{reason} ({self._location})")


def _join_fields(text: str) -> str:
    return text.replace(_FIELD_SEPARATOR, " ").replace(_QUOTE_MARKER, "")


def _expand_braces(text: str) -> Iterable[str]:
    if not (match := _BRACES.match(text)):
        return [text]
    prefix, first, last, step, choices = match.groups()
    if choices:
        items = choices.split(",")
    else:
        sign = 1 if int(first) <= int(last) else -1
        items = map(str, range(int(first), int(last) + sign, sign * int(step or 1)))
    return (prefix + item + rest for item in items for rest in _expand_braces(text[match.end() :]))


def _evaluate_integer(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.BinOp(left=left, op=action, right=right) if type(action) in _OPERATORS:
            result = _OPERATORS[type(action)](_evaluate_integer(left), _evaluate_integer(right))
            if 0 <= result < 2**53:
                return result
    raise ValueError("unsupported expression")
