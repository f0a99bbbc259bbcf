from .base import versions_used as versions_used
from .choice import ENGINES as ENGINES
from .choice import choose as choose
from .encoder import Encoded as Encoded
from .encoder import Encoder as Encoder
from .encoder import EngineMismatch as EngineMismatch
