"""The headers that a chat template puts before each role's words, found by rendering chats with planted words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct

from tokenmill.chat.base import BadChat, Chat, Message
from tokenmill.chat.forms import FittedTemplate
from tokenmill.chat.template import CLOSE as GENERATION_CLOSE
from tokenmill.chat.template import OPEN as GENERATION_OPEN
from tokenmill.chat.template import Template
from tokenmill.core.paths import BUILT
from tokenmill.curate.roles import CLOSE, OPEN, START, Role, marked_spellings
from tokenmill.dataset.reading import Dataset
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import Tokenizer

_PLANTED = re.compile(rb"qz(system|user|assistant|tool)x")
_MARKER = re.compile(b"%s.*?%s" % (OPEN, CLOSE))
_LISTED = "qzlistedx"
_FUNCTION = {"name": _LISTED, "description": "d", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}

Lead = tuple[bytes, Role]  # All that lies between the words of two messages, and the role of the second.


class _Recipe(Struct):
    bos_token: str | None = None
    eos_token: str | None = None


class _Plan(Struct):
    recipe: _Recipe
    templates: dict[str, str] = {}


class _Built(Struct):
    plan: _Plan


def _said(*roles: str) -> list[Message]:
    return [{"role": role, "content": f"qz{role}x"} for role in roles]


def _probes() -> Iterator[Chat]:
    turn, tools = _said("user", "assistant"), [{"type": "function", "function": _FUNCTION}]
    call: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = _said("tool")[0] | {"tool_call_id": _CALL["id"]}
    for messages, listed in (
        (turn * 2, None),
        (_said("system") + turn * 2, None),
        (turn, tools),
        ([turn[0], call, result, turn[1]], None),
    ):
        yield Chat(messages, [True] * len(messages), listed)


def _leads(template: FittedTemplate, tokenizer: Tokenizer, spellings: list[bytes]) -> Iterator[Lead]:
    for chat in _probes():
        with suppress(BadChat):  # The dataset has no chat of a shape that its template refuses.
            text = (
                template.render(template.fit(chat)).replace(GENERATION_OPEN, "").replace(GENERATION_CLOSE, "")
            )
            spelled = START + b"".join(spellings[number] for number in tokenizer.reference(False)(text))
            pieces = _PLANTED.split(spelled)
            yield from zip(pieces[::2], (Role[name.decode().upper()] for name in pieces[1::2]))


def _header(lead: bytes, rivals: Sequence[bytes]) -> bytes:
    """The shortest ending of a lead that no other role's has. One with a special token cannot be mere text."""
    for beginning in (OPEN, rb"[<\[\n]"):
        for found in reversed(list(re.finditer(beginning, lead))):
            ending = lead[found.start() :]
            if (
                ending.strip()
                and lead.count(ending) == 1
                and not any(each.endswith(ending) for each in rivals)
            ):
                return ending
    return lead


def _headers(leads: Sequence[Lead]) -> dict[bytes, Role]:
    listed = _LISTED.encode()
    # Some templates put the system prompt or the tools into the user's first message.
    shared = {lead for lead, role in leads if role == Role.SYSTEM and (lead, Role.USER) in leads}
    plain = [(lead, role) for lead, role in leads if lead.strip() and listed not in lead]
    plain = [(lead, role) for lead, role in plain if not (role == Role.SYSTEM and lead in shared)]
    headers = {}
    for lead, role in sorted(plain, key=lambda each: each[1] == Role.USER):  # The user's wins a tie.
        rivals = [other for other, whose in plain if whose != role and other != lead]
        headers[_header(lead, rivals)] = role
    of_user = [header for header, role in headers.items() if role == Role.USER]
    for before, _, after in (lead.partition(listed) for lead, _ in leads if listed in lead):
        # Tools that have a special token of their own may come anywhere, such as before the last question.
        for marker in _MARKER.findall(before)[-1:]:
            if not any(marker in lead for lead, _ in plain):
                headers[marker] = Role.SYSTEM
        for header in of_user:
            if header in before and header not in after:
                shared.add(header + before.rpartition(header)[2].partition(b"\n")[0])
    return headers | dict.fromkeys(shared, Role.UNSURE)


def _plan_of(dataset: Dataset) -> _Plan | None:
    built = dataset.folder.read_json(BUILT, _Built) if dataset.manifest and dataset.contents.masked else None
    return built.plan if built and built.plan.templates else None


def headers_of(dataset: Dataset, others: Sequence[Dataset] = ()) -> dict[bytes, Role]:
    """A dataset with no record of its template may have used its tokenizer's, or that of one of `others`."""
    tokenizer, plans = dataset.tokenizer, [_plan_of(dataset)]
    if plans == [None]:
        own = tokenizer.chat_template or {}
        plans = [*map(_plan_of, others), _Plan(_Recipe(), {"default": own} if isinstance(own, str) else own)]
    headers: dict[bytes, Role] = {}
    spellings = marked_spellings(tokenizer)
    for plan in filter(None, plans):
        tokens = {"bos_token": plan.recipe.bos_token, "eos_token": plan.recipe.eos_token}
        variables = tokenizer.named_tokens | {name: token for name, token in tokens.items() if token}
        for source in plan.templates.values():
            with suppress(
                TokenmillError
            ):  # A template that does not run is not the one that made these chats.
                template = FittedTemplate(Template(source, variables))
                headers |= _headers(list(_leads(template, tokenizer, spellings)))
    return headers
