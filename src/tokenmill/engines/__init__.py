"""Text to ids on the fastest engine that gives the reference's ids."""

from tokenmill.engines.choice import ENGINES, choose
from tokenmill.engines.encoder import Encoded, Encoder, EngineMismatch

__all__ = ["ENGINES", "Encoded", "Encoder", "EngineMismatch", "choose"]
