"""JSON arrays and pretty-printed objects, streamed and handed on as JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain

from tokenmill.errors import TokenmillError
from tokenmill.inputs import base
from tokenmill.inputs.base import FileRange, Gap, Reject

_SPACE = re.compile(r"[ \t\r\n]*")
_INSIDE_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*){0,1000}', re.DOTALL)
# Only the end is wanted: objects are not kept, and int() has a size limit.
_scan = json.JSONDecoder(parse_int=len, object_pairs_hook=len).raw_decode
_MARGIN = 16  # a literal, number or escape this near the buffer's end may only be cut short


def too_deep(number: int) -> Reject:
    return Reject(number, "too_deep", "The record is nested too deeply. Flatten it or remove it.")


def is_document(head: bytes, format: str) -> bool:
    """Whether a file with this beginning is an array or pretty-printed, and so is not JSON Lines."""
    first, _, rest = head.lstrip().partition(b"\n")
    first, rest = first.rstrip(), rest.lstrip()
    if first.startswith(b"["):
        if rest and first.endswith(b"]") and rest.startswith(b"{"):
            return False  # one bad line, at the top of JSON Lines
        return format == "json" or bool(re.match(rb"\[\s*(\{|\]|\Z)", first))
    unfinished = format == "json" and first.startswith(b"{") and not first.endswith(b"}")
    return (first == b"{" or unfinished) and bool(rest) and not rest.startswith(b"{")


def _never_closes(text: str, quote: int) -> bool:
    end = base.end_of_run(_INSIDE_STRING, text, quote + 1)
    return not text.startswith('"', end)


class _Refused(Exception):
    """Carries a Reject for a value whose end cannot be found."""


class _Scanner:
    """Holds bytes as Latin-1, which keeps them as they are and leaves bad UTF-8 to its own record."""

    def __init__(self, source: FileRange, chunks: Iterator[bytes]) -> None:
        self.source, self.chunks = source, chunks
        self.text, self.at, self.lines, self.count = "", 0, 0, 0

    def fill(self) -> bool:
        """Double what is held, so that rescanning a huge value takes linear time in all."""
        if (first := next(filter(None, self.chunks), None)) is None:
            return False
        self.lines += self.text.count("\n", 0, self.at)
        text, self.text, self.at = self.text[self.at :], "", 0
        wanted = min(2 * len(text), base.MAX_RECORD + _MARGIN)
        for chunk in chain([first], self.chunks):
            text += chunk.decode("latin-1")  # grows in place, where a join would need twice the memory
            if len(text) > wanted:
                break
        self.text = text
        return True

    def peek(self) -> str:
        """Skip white space and give the next character, which is empty at the end of the file."""
        while True:
            self.at = base.end_of_run(_SPACE, self.text, self.at)
            if self.at < len(self.text) or not self.fill():
                return self.text[self.at : self.at + 1]

    def take(self, mark: str) -> bool:
        """Step over `mark` if it comes next, and say whether it did."""
        if self.peek() != mark:
            return False
        self.at += 1
        return True

    def value(self) -> bytes:
        """The next JSON value on one line. More of the file is read until its end is found."""
        self.peek()
        string = None  # The offset in the value of a string whose end has not been read yet.
        while True:
            problem = None
            # Scanning such a string again would copy it.
            while string is not None and _never_closes(self.text, self.at + string):
                if len(self.text) - self.at > base.MAX_RECORD:
                    raise _Refused(base.too_large(0))
                if not self.fill():
                    break
            try:
                where = reached = _scan(self.text, self.at)[1]
            except RecursionError:
                raise _Refused(too_deep(0)) from None
            except json.JSONDecodeError as error:
                problem, where = error.msg, error.pos
                string = where - self.at if problem.startswith("Unterminated") else None
                reached = where if string is None else len(self.text)
            if reached - self.at > base.MAX_RECORD:
                raise _Refused(base.too_large(0))
            if reached + _MARGIN <= len(self.text) or not self.fill():
                break
        if problem:
            raise self.broken(f"The JSON is broken or cut short ({problem.removesuffix(' at')}).", where)
        raw, self.at = self.text[self.at : where], where
        self.count += 1
        # Valid JSON has line ends only between tokens.
        return raw.encode("latin-1").replace(b"\n", b" ")

    def values(self) -> Iterator[bytes]:
        while self.peek():
            if not self.take("["):
                yield self.value()
            elif not self.take("]"):
                yield self.value()
                while self.take(","):
                    yield self.value()
                if not self.take("]"):
                    raise self.broken("The JSON array is broken or cut short (Expecting , or ]).", self.at)

    def broken(self, problem: str, where: int) -> TokenmillError:
        line = self.lines + self.text.count("\n", 0, where) + 1
        return TokenmillError(
            f"{self.source.name}, line {line}, record {self.count + 1}: {problem} Nothing after it can be "
            "read. Repair the file, or write it as JSON Lines, where a bad record can be skipped."
        )


def as_lines(source: FileRange, chunks: Iterator[bytes]) -> Iterator[bytes | Gap]:
    scanner = _Scanner(source, chunks)
    held: list[bytes] = []
    size, reject = 0, None
    try:
        for value in scanner.values():
            held.append(value)
            size += len(value)
            if size >= source.reading.block_size:
                yield b"\n".join(held)
                held, size = [], 0
    except _Refused as refused:
        reject = refused.args[0]
    if held:
        yield b"\n".join(held)
    if reject:
        yield Gap(0, 1, reject)
        raise scanner.broken(reject.detail, scanner.at)
