"""Write the manual's reference from the code. `make reference` runs this."""

from pathlib import Path

from tools.commands_page import commands_page
from tools.python_page import python_page

FOLDER = Path(__file__).parent.parent / "docs/reference"
_NOTICE = "<!-- `make reference` writes this page from the code. Edit the code, not the page. -->"


def pages() -> dict[str, str]:
    blocks = {"commands.md": commands_page(), "python.md": python_page()}
    return {name: "\n\n".join(filter(None, [_NOTICE, *page])) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
