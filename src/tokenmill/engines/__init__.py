"""Text to ids on the fastest engine that gives the reference's ids."""

from typing import TYPE_CHECKING

from tokenmill.lazy import exports

if TYPE_CHECKING:
    from tokenmill.engines.choice import ENGINES, choose
    from tokenmill.engines.encoder import Encoded, Encoder, EngineMismatch
    from tokenmill.engines.versions import versions_used

__all__ = ["ENGINES", "Encoded", "Encoder", "EngineMismatch", "choose", "versions_used"]
__getattr__ = exports(
    __name__,
    {"ENGINES": "choice", "choose": "choice", "versions_used": "versions"}
    | dict.fromkeys(["Encoded", "Encoder", "EngineMismatch"], "encoder"),
)
