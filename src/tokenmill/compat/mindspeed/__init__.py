"""MindSpeed-LLM's instruction datasets and its FSDP2 provider, under their own names.

Where the original reads global arguments, these take `args=` and `tokenizer=`.
The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
