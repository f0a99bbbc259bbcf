"""What an output folder can hold, and what each kind of request does about it."""

from enum import Enum, auto
from typing import NamedTuple

from tokenmill.config.options import RunOptions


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
