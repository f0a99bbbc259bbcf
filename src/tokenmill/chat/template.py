"""A chat template in a sandbox, with the environment that `transformers` gives one."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock
from jinja2.runtime import LoopContext

from tokenmill.chat.base import BadChat, Chat
from tokenmill.chat.limits import TIMER, LimitedSandbox, Timer
from tokenmill.core.dates import parse_moment
from tokenmill.errors import TokenmillError, UsageError

# Noncharacters, which Unicode keeps for a program's own use.
OPEN, CLOSE = "\ufdd0\ufdd1\ufdd0", "\ufdd0\ufdd2\ufdd0"
_DATE = "2025-01-01"  # the clock would make no two builds alike
_LOOP_VALUES = frozenset(["first", "last", "index", "index0", "length"])
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(Extension):
    """`{% generation %}`, with which a template marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    def _mark(self, caller: Callable[[], str]) -> str:
        return f"{OPEN}{caller()}{CLOSE}"


class _Sandbox(LimitedSandbox):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` would otherwise fail as an attribute first, which is most of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES and attribute in obj:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_VALUES:  # plain numbers, which need no checks
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source = source
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        environment.filters["tojson"] = _to_json
        try:
            now = parse_moment(str(variables.get("now", _DATE)))
        except ValueError:
            raise UsageError(f"--template-arg now takes a date such as {_DATE}.") from None
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TokenmillError(
                f"The chat template is not valid Jinja{line}: {error}. Check --template."
            ) from None
        self._variables = {
            **environment.globals,
            "raise_exception": _raise,
            "strftime_now": lambda format: now.strftime(format),
            "documents": None,
            **variables,
        }

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """Render the messages. Each generation block, if the template has any, is put between OPEN and CLOSE."""
        variables = {**self._variables, **chat.variables, "messages": chat.messages, "tools": chat.tools}
        variables["add_generation_prompt"] = prompt
        variables[TIMER] = Timer()
        try:
            # As `render` does, but without copying and merging the variables twice more.
            context = self._template.new_context(variables, shared=True)
            return LimitedSandbox.concat(self._template.root_render_func(context))
        except TokenmillError:  # It ran out of time, as it would on every other chat.
            raise
        except Exception as error:
            kind = "" if type(error) is jinja2.TemplateError else f"{type(error).__name__}: "
            advice = "Mend the record, or give another --template."
            raise BadChat(
                "template_error", f"The chat template refuses it ({kind}{error}). {advice}"
            ) from None
