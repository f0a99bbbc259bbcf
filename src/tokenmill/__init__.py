"""Raw text and chats in, training batches out.

The public names are listed in `__init__.pyi`, and each is imported on first use, so that `import tokenmill`
is quick. Editors and type checkers read the same list.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
