"""Split a script into words and operators. Words keep their quotes."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from harness.errors import InputError

_BLANKS = re.compile(r"(?:[ \t]|\\\n)*+(?:#.*)?")
_REDIRECTION = re.compile(r"(?:\d*(?:<<[-<]?|[<>]&|>[>|]|[<>](?!\())|&>>?)")
_OPERATOR = re.compile(r"\n|&&|\|[|&]?|;;&?|;&|[;&)]|\((?!\()")
_TEST_COMMAND = re.compile(r"(?s)\[\[\s(?:(?!\[\[\s).)*?\s\]\]")
_WORD_TEXT = re.compile(r"[^ \t\n;&|<>()\\'\"`$]*")
_ARRAY_START = re.compile(r"\w+\+?=\(|[<>(](?=\()")
_FLAT_CONSTRUCT = re.compile(
    r"(?s)\\.?|'[^']*'|\$'(?:\\.|[^\\'])*+'|`(?:\\.|[^\\`])*+`|\$(?![({'])|#[^\n]*"
)
# For each opening character, its closing one and the constructs that may be nested in it.
_NESTED_CONSTRUCTS = {
    '"': re.compile(r'(")|[\\`]|\$[({]'),
    "(": re.compile(r"""(\))|[\\`'"($]|(?<=\s)#"""),
    "{": re.compile(r"""(\})|[\\`'"$]"""),
}


class Token(NamedTuple):
    kind: Literal["word", "operator", "redirection"]
    text: str
    source_location: str
    here_document: str | None = None
    """For the delimiter after `<<`, the text that it encloses."""


def find_construct_end(text: str, start: int) -> int:
    """Return the end of the quote, escape or substitution at `start`, or raise ValueError."""
    if match := _FLAT_CONSTRUCT.match(text, start):
        return match.end()
    index = start + (text[start] == "$")
    pattern = _NESTED_CONSTRUCTS.get(text[index])
    index += 1
    while pattern and (match := pattern.search(text, index)):
        if match[1]:
            return match.end()
        index = find_construct_end(text, match.start())
    raise ValueError("a quote or a bracket is not closed")


def split_tokens(text: str, source: str, line: int = 1) -> list[Token]:
    """Return the tokens of `text`, which begins at `line` of the file `source`."""
    tokens: list[Token] = []
    index = line_start = 0
    while (start := _match_end(_BLANKS, text, index)) < len(text):
        line += text.count("\n", index, start)
        location = f"{source}:{line}"
        if match := _REDIRECTION.match(text, start):
            tokens.append(Token("redirection", match[0], location))
        elif match := _OPERATOR.match(text, start):
            tokens.append(Token("operator", match[0], location))
        else:
            tokens.append(
                Token("word", text[start : _find_word_end(text, start, location)], location)
            )
        index = start + len(tokens[-1].text)
        if tokens[-1].text == "\n":
            for delimiter_index in _find_here_documents(tokens, line_start):
                tokens[delimiter_index], index = _read_here_document(
                    tokens[delimiter_index], text, index
                )
            line_start = len(tokens)
        line += text.count("\n", start, index)
    return tokens


def _match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _find_word_end(text: str, start: int, location: str) -> int:
    index = _match_end(_TEST_COMMAND, text, start)
    try:
        if match := _ARRAY_START.match(text, index):
            index = find_construct_end(text, text.index("(", match.start()))
        while text.startswith(tuple("\\'\"`$"), index := _match_end(_WORD_TEXT, text, index)):
            index = find_construct_end(text, index)
    except ValueError as error:
        raise InputError(f"{location}: {error}. Check the script with `bash -n`.") from None
    return index


def _find_here_documents(tokens: list[Token], start: int) -> Iterator[int]:
    for index in range(start, len(tokens) - 1):
        if tokens[index].kind == "redirection" and tokens[index].text in ("<<", "<<-"):
            yield index + 1


def _read_here_document(delimiter: Token, text: str, start: int) -> tuple[Token, int]:
    name = re.escape(re.sub(r"['\"\\]", "", delimiter.text))
    if not (match := re.compile(rf"(?m)^\t*{name}$\n?").search(text, start)):
        raise InputError(f"{delimiter.source_location}: the here-document has no end delimiter.")
    return delimiter._replace(here_document=text[start : match.start()]), match.end()
