"""Turns text into ids on the fastest engine that gives the same ids as the reference.

The public names are listed in `__init__.pyi`, and each is imported on first use, so that an engine
can begin loading before NumPy is imported.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
