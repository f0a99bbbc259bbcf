"""What an output folder can hold, and what each kind of request does about it."""

import os
from collections.abc import Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from tokenmill.core.schema import Input
from tokenmill.errors import TokenmillError
from tokenmill.options import RunOptions
from tokenmill.storage import is_url
from tokenmill.storage.folder import Folder


class State(Enum):
    """Where several describe a folder, the first counts."""

    JOURNAL = auto()  # Publishing was cut short.
    UNREADABLE = auto()  # The record of unfinished work is damaged.
    JUST_PUBLISHED = auto()  # This result, which another process published while this one waited.
    BEGUN_AFRESH = auto()  # This plan, unfinished, which began with --overwrite.
    THIS_RESULT = auto()
    BEGUN = auto()  # This plan, unfinished.
    UNEXPLAINED = auto()  # A dataset with no record of how it was made.
    DAMAGED_RESULT = auto()  # This result, with a file missing or damaged.
    OTHER_RESULT = auto()  # A result from other inputs or settings.
    OTHER_BEGUN = auto()  # Another plan, unfinished, with finished work that this plan cannot use.
    NOTHING = auto()  # Nothing that would be lost.


class Action(Enum):
    FINISH_PUBLISHING = auto()  # The folder is then looked at again.
    KEEP = auto()
    RESUME = auto()
    REUSE = auto()  # Begin this plan, with whatever finished work still fits it.
    RESTART = auto()  # Begin this plan with nothing.
    REFUSE = auto()


class Finding(NamedTuple):
    state: State
    refusal: str = ""  # The message, if the request is refused.


# fmt: off
_ACTIONS = {
    #                      a plain request  --update       --overwrite
    State.JOURNAL:        (Action.FINISH_PUBLISHING,) * 3,
    State.UNREADABLE:     (Action.REFUSE,   Action.REFUSE, Action.RESTART),
    State.JUST_PUBLISHED: (Action.KEEP,     Action.KEEP,   Action.KEEP),
    State.BEGUN_AFRESH:   (Action.RESUME,   Action.RESUME, Action.RESUME),
    State.THIS_RESULT:    (Action.KEEP,     Action.KEEP,   Action.RESTART),
    State.BEGUN:          (Action.RESUME,   Action.RESUME, Action.RESTART),
    State.UNEXPLAINED:    (Action.REFUSE,   Action.REFUSE, Action.RESTART),
    State.DAMAGED_RESULT: (Action.REFUSE,   Action.REUSE,  Action.RESTART),
    State.OTHER_RESULT:   (Action.REFUSE,   Action.REUSE,  Action.RESTART),
    State.OTHER_BEGUN:    (Action.REFUSE,   Action.REUSE,  Action.RESTART),
    State.NOTHING:        (Action.REUSE,    Action.REUSE,  Action.RESTART),
}
# fmt: on


def action_for(state: State, options: RunOptions) -> Action:
    plain, update, overwrite = _ACTIONS[state]
    if options.overwrite:
        return overwrite
    return update if options.update else plain


def true_path(url: str) -> str:
    """The one name of a file that links may give several."""
    return url if is_url(url) else os.path.realpath(url)


def stored_in(inputs: Iterable[Input]) -> set[str]:
    """The files that hold these inputs. For a member, that is its archive."""
    return {file.member.archive.url if file.member else file.url for file in inputs}


def names_in(folder: Folder, directory: str) -> list[str]:
    """All that takes up a name there, which on a disk includes folders and broken links."""
    if is_url(folder.url):
        return list(folder.sizes(directory))
    return os.listdir(folder.path(directory)) if os.path.isdir(folder.path(directory)) else []


def check_room(
    output: Folder, taken: Iterable[str], ours: Collection[str], inputs: Iterable[str], option: str = "-o"
) -> None:
    """Refuse work that would cost a file which is not ours to lose. The paths are relative to `output`.

    `taken` are the names in use among those that the result may need. `ours` are the recorded files that it replaces.
    """
    taken = list(taken)
    at_stake = {true_path(output.path(path)): path for path in (*taken, *ours)}
    if not at_stake:
        return
    if read := sorted(at_stake.keys() & set(map(true_path, inputs))):
        raise TokenmillError(
            f"{output.path(at_stake[read[0]])} is an input, and the result would replace it. "
            f"Give another {option}."
        )
    for path in sorted({*taken, *ours}):
        where = output.path(path)
        if path not in ours or (not is_url(where) and os.path.isdir(where)):
            raise TokenmillError(
                f"{where} is from another build or program: its name is one of the result's, but no record "
                f"of tokenmill's lists it. Move it away, or give another {option}."
            )
