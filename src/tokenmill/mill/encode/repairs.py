"""Saying once, at the end of a build, what its records lost and which of their fields were not used."""

import logging
import shlex
from collections.abc import Iterable

from tokenmill.config.units import plural
from tokenmill.core.schema import Accounts
from tokenmill.mill.encode.parts import Parts
from tokenmill.mill.encode.stage import MOST_UNUSED_FIELDS

log = logging.getLogger(__name__)

_ANOTHER_TEMPLATE = "Another --template may not."
_WARNINGS = {
    "reasoning_not_rendered": (
        "The template leaves out the reasoning of {chats}. If it keeps only the last turn's, --each-turn trains "
        f"every turn with its own. {_ANOTHER_TEMPLATE}"
    ),
    "system_not_rendered": f"The template leaves out the system message of {{chats}}. {_ANOTHER_TEMPLATE}",
    "developer_not_rendered": (
        "The template leaves out the developer message of {chats}. --map system=developer makes it the system's."
    ),
    "system_field_overridden": (
        "In {chats}, the messages begin with a system message, so the record's own system field is left out."
    ),
    "template_kwargs_not_rendered": "The template does not read all the chat_template_kwargs of {chats}.",
    "control_token_as_text": (
        "Control tokens that are spelled out in {chats} stay text. --special-text token makes them tokens."
    ),
    "train_flag_not_on_an_answer": (
        "In {chats}, a message that is not the assistant's is marked to be trained, and is not. "
        "--train-on all trains every token."
    ),
    "not_checked_for_parts_left_out": "It could not be checked whether the template shows all of {chats}.",
}


def warn_of_repairs(output: str, accounts: Accounts) -> None:
    if count := accounts.dropped.get("label_false"):
        log.warning(
            "Dropped %s with a false label, which is KTO's mark for a bad answer. "
            "If the field means something else, give --map label= to keep them.",
            plural(count, "chat"),
        )
    if accounts.unknown_tokens:
        log.warning(
            "The tokenizer cannot spell all of %s, and wrote %s in place of that text. `%s` lists them.",
            plural(accounts.repaired["unknown_token"], "record"),
            plural(accounts.unknown_tokens, "unknown token"),
            shlex.join(["tokenmill", "inspect", output, "--repaired", "unknown_token"]),
        )
    for kind, count in accounts.repaired.items():
        warning = _WARNINGS.get(kind)
        if warning is None and kind.endswith("_not_rendered"):
            what = kind.removesuffix("_not_rendered").replace("_", " ")
            warning = f"The template leaves out the {what} of {{chats}}. {_ANOTHER_TEMPLATE}"
        if warning:
            command = shlex.join(["tokenmill", "inspect", output, "--repaired", kind])
            log.warning("%s `%s` lists them.", warning.format(chats=plural(count, "chat")), command)


def warn_of_unused_fields(parts: Parts, named: Iterable[str]) -> None:
    """`named` are the fields that options use."""
    unused = {field for _, receipt in parts for field in receipt.unused}
    unused -= {spelling for field in named for spelling in (field, field.split(".")[0])}
    if unused:
        fields = ", ".join(repr(field[:60]) for field in sorted(unused)[:MOST_UNUSED_FIELDS])
        log.warning("These fields of the records were not used: %s. --map can give one a meaning.", fields)
