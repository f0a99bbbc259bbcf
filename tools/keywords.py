"""Write src/tokenmill/keywords.py from the declared options. Run it after changing one.

Type checkers and editors run no code, so they need each function's keywords spelled out.
"""

from pathlib import Path

import tokenmill

PATH = Path(tokenmill.__file__).with_name("keywords.py")
HEAD = '''"""The functions' keywords, for type checkers. tools/keywords.py writes them from the options."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from tokenmill.values import Filter, Pairs, PathLike, Quantity
'''


def source(types: dict[str, dict[str, str]]) -> str:
    lines = [HEAD]
    for function, keywords in types.items():
        lines.append(f"\nclass {function.title().replace('_', '')}Keywords(TypedDict, total=False):")
        lines += [f"    {name}: {accepts}".replace("'", '"') for name, accepts in keywords.items()]
        lines.append("")
    return "\n".join(lines)


def declared_types() -> dict[str, dict[str, str]]:
    """By public function, the type of each keyword that it takes through `options.takes`."""
    found = {name: getattr(getattr(tokenmill, name), "keyword_types", None) for name in tokenmill.__all__}
    return {name: types for name, types in sorted(found.items()) if types}


if __name__ == "__main__":
    PATH.write_text(source(declared_types()))
