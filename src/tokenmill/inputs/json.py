"""JSON arrays, pretty-printed objects and records that are not plain objects, streamed and handed on as JSON Lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from tokenmill.errors import TokenmillError, choices
from tokenmill.inputs import base
from tokenmill.inputs.base import FileRange, Gap, Reading, Reject, Row

_DEEPEST_ADVISED = 4


def is_message(value: Any, reading: Reading) -> bool:
    """Whether a value is one turn of a chat, and not a record that holds a whole chat."""
    if not isinstance(value, dict):
        return False
    names, keys = dict(reading.names), {key.lower() for key in value}
    roles = {"role", "from", names.get("role", "role").lower()}
    contents = {"content", "value", names.get("content", "content").lower()}
    holders = {"messages", "conversations", "conversation", "prompt", "instruction", "chosen"}
    return bool(keys & roles and keys & contents and not keys & holders)


def begins_chat(raw: bytes, reading: Reading) -> bool:
    """Whether chats are wanted and this JSON is a message, or a list that begins with one."""
    if not reading.chats:
        return False
    try:
        value = json.loads(raw)
    except (ValueError, RecursionError):
        return False
    return is_message(value[0] if value and isinstance(value, list) else value, reading)


def as_row(value: Any, number: int, reading: Reading) -> Row | Reject:
    """A bare string is the record's text, and a bare list of objects is its messages."""
    listed = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if isinstance(value, dict):
        return value
    if isinstance(value, str) and not reading.chats:
        return {reading.text_key: value}
    if listed and reading.chats:
        return {dict(reading.names).get("messages", "messages"): value}
    if listed and value:
        advice = "If it is a chat, give --kind chat."
    elif isinstance(value, str):
        advice = "If it is plain text, leave out --kind."
    else:
        advice = 'Write it as {"text": ...}, or check --input-format.'
    return Reject(number, "not_an_object", f"The record is not a JSON object. {advice}")


def key_of_records(value: Any, alone: bool, depth: int = 0) -> str | None:
    """The dotted key of a list that may be the true records. Strings count only in a lone record."""
    if not isinstance(value, dict) or depth > _DEEPEST_ADVISED:
        return None
    shapes = (dict, list, str) if alone else (dict, list)
    lists = {
        key: len(item)
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], shapes)
        if not is_message(item[0], Reading())
    }
    if lists:
        return str(max(lists, key=lists.__getitem__))
    for key, item in value.items():
        if inner := key_of_records(item, alone, depth + 1):
            return f"{key}.{inner}"
    return None


_SPACE = re.compile(r"[ \t\r\n]*")
_INSIDE_STRING = re.compile(r'[^"\\]*(?:\\.[^"\\]*){0,1000}', re.DOTALL)
# Only the end is wanted: objects are not kept, and int() has a size limit.
_scan = json.JSONDecoder(parse_int=len, object_pairs_hook=len).raw_decode
_KEYS_SHOWN = 50
_MARGIN = 16  # a literal, number or escape this near the buffer's end may only be cut short
_TOO_LARGE = base.too_large(
    0, "If it holds the records, give their key with --records-key. Or else split it."
)


def too_deep(number: int) -> Reject:
    return Reject(number, "too_deep", "The record is nested too deeply. Flatten it or remove it.")


def is_document(head: bytes, format: str, reading: Reading) -> bool:
    """Whether a file with this beginning is an array or pretty-printed, and so is not JSON Lines."""
    first, _, rest = head.lstrip().partition(b"\n")
    first, rest = first.rstrip(), rest.lstrip()
    if reading.records_key:
        return True
    if first.startswith(b"["):
        if begins_chat(first, reading) or (reading.chats and first == b"[]" and rest):
            return False  # a bare chat on each line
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
                    raise _Refused(_TOO_LARGE)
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
                raise _Refused(_TOO_LARGE)
            if reached + _MARGIN <= len(self.text) or not self.fill():
                break
        if problem:
            raise self.broken(f"The JSON is broken or cut short ({problem.removesuffix(' at')}).", where)
        raw, self.at = self.text[self.at : where], where
        # Valid JSON has line ends only between tokens.
        return raw.encode("latin-1").replace(b"\n", b" ")

    def entries(self, closing: str) -> Iterator[None]:
        """Stop at each entry of the array or object that was just opened, for the caller to read it."""
        if self.take(closing):
            return
        yield
        while self.take(","):
            yield
        if not self.take(closing):
            what = "array" if closing == "]" else "object"
            raise self.broken(f"The JSON {what} is broken or cut short (Expecting , or {closing}).", self.at)

    def key(self) -> str:
        raw = self.value() if self.peek() == '"' else b""
        if not raw or not self.take(":"):
            raise self.broken("The JSON object is broken or cut short (Expecting a key and :).", self.at)
        return str(json.loads(raw.decode(errors="replace")))

    def skip(self) -> None:
        """Pass over a value, which may be another list of records and too large to hold."""
        if self.take("["):
            for _ in self.entries("]"):
                self.value()
        elif self.take("{"):
            for _ in self.entries("}"):
                self.key()
                self.skip()
        else:
            self.value()

    def elements(self) -> Iterator[bytes]:
        """The records of the array that was just opened. An array of messages is itself one record."""
        elements = (self.value() for _ in self.entries("]"))
        if (first := next(elements, None)) is None:
            return
        if not first.startswith(b"{") or not begins_chat(first, self.source.reading):
            yield first
            yield from elements
            return
        chat = bytearray(b"[" + first)
        for message in elements:
            chat += b"," + message
            if len(chat) > base.MAX_RECORD:
                raise _Refused(base.too_large(0))
        yield bytes(chat + b"]")

    def under(self, dotted: str) -> Iterator[bytes]:
        """The records under a dotted key of the next value. A list on the way is followed into each element."""
        if self.take("["):
            for _ in self.entries("]"):
                yield from self.under(dotted)
            return
        if not self.take("{"):
            self.value()  # If this is not JSON at all, the file is at fault and not the key.
            raise self.misnamed(f"{dotted!r} is looked for in a value that is not an object.")
        keys: list[str] = []
        found = False
        for _ in self.entries("}"):
            key = self.key()
            if key == dotted:
                if not self.take("["):
                    raise self.misnamed(f"{key!r} is not a list.")
                found = True
                yield from self.elements()
            elif dotted.startswith(f"{key}."):
                found = True
                yield from self.under(dotted[len(key) + 1 :])
            else:
                self.skip()
            if len(keys) < _KEYS_SHOWN:
                keys.append(key)
        if not found:
            raise self.misnamed(f"there is no key {dotted!r}. {choices(dotted, keys)}")

    def values(self) -> Iterator[bytes]:
        while self.peek():
            if key := self.source.reading.records_key:
                yield from self.under(key)
            elif self.take("["):
                yield from self.elements()
            else:
                yield self.value()

    def line(self, where: int) -> int:
        return self.lines + self.text.count("\n", 0, where) + 1

    def misnamed(self, problem: str) -> TokenmillError:
        option = f"--records-key {self.source.reading.records_key}"
        return TokenmillError(
            f"{self.source.name}, line {self.line(self.at)}: {option} does not fit: {problem}"
        )

    def broken(self, problem: str, where: int) -> TokenmillError:
        return TokenmillError(
            f"{self.source.name}, line {self.line(where)}, record {self.count + 1}: {problem} Nothing after it can be "
            "read. Repair the file, or write it as JSON Lines, where a bad record can be skipped."
        )


def as_lines(source: FileRange, chunks: Iterator[bytes]) -> Iterator[bytes | Gap]:
    scanner = _Scanner(source, chunks)
    held: list[bytes] = []
    size, reject = 0, None
    try:
        for value in scanner.values():
            scanner.count += 1
            held.append(value)
            size += len(value)
            if size >= source.reading.block_size:
                yield b"\n".join(held)
                held, size = [], 0
    except _Refused as refused:
        reject = refused.args[0]
    except RecursionError:
        reject = too_deep(0)
    if held:
        yield b"\n".join(held)
    if reject:
        yield Gap(0, 1, reject)
        raise scanner.broken(reject.detail, scanner.at)
