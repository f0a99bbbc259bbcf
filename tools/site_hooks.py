"""Hooks for MkDocs, which let a page link to any file of the repository as plain Markdown would.

Each file or folder outside `docs/` that a page links to becomes a page of the site, under `repository/`.
"""

import os
import re
import sys
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
sys.path.insert(0, str(ROOT))  # MkDocs loads this file by its path, and restores `sys.path` afterwards.

from tools.markup import anchor  # noqa: E402

# The first two alternatives pass over code, in which brackets are not a link.
_LINK = re.compile(r"(?ms)^```.*?^```|`[^`\n]*`|(?<=\]\()(?P<path>[^\s:#)]+)(?=[#)])")
_IMAGES = (".png", ".svg", ".jpg")
_LANGUAGES = {".py": "python", ".sh": "sh", ".toml": "toml"}


def _place(path: Path) -> str:
    """Where a file of the repository is among the site's sources."""
    if path == DOCS:
        return "index.md"
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = f"repository/{path.relative_to(ROOT).as_posix()}"
    return name if path.suffix in (".md", *_IMAGES) else f"{name}.md"


def _relinked(markdown: str, path: Path, linked: list[Path]) -> str:
    """The page with its links leading within the site. Their targets are added to `linked`."""

    def relink(link: re.Match[str]) -> str:
        if not link["path"]:
            return link[0]
        target = Path(os.path.normpath(path.parent / link["path"]))
        if not target.exists() or not target.is_relative_to(ROOT):
            return link[0]  # MkDocs reports it.
        linked.append(target)
        return os.path.relpath(_place(target), os.path.dirname(_place(path)) or ".")

    return _LINK.sub(relink, markdown)


def _as_markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    title = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_dir():
        names = sorted(child.name for child in path.iterdir() if child.is_file() and child.name[0] != ".")
        return title + "".join(f"- [`{name}`]({path.name}/{name})\n" for name in names)
    return f"{title}`````{_LANGUAGES.get(path.suffix, 'text')}\n{path.read_text(encoding='utf-8')}`````\n"


def on_config(config):
    config.mdx_configs.setdefault("toc", {})["slugify"] = anchor


def on_files(files, config):
    linked: list[Path] = []
    for file in files.documentation_pages():
        file.content_string = _relinked(file.content_string, DOCS / file.src_uri, linked)
    for path in linked:  # The list grows as the new pages link to more.
        if path.is_relative_to(DOCS) or files.get_file_from_path(_place(path)):
            continue
        content = path.read_bytes() if path.suffix in _IMAGES else _as_markdown(path)
        if path.suffix == ".md" or path.is_dir():
            content = _relinked(content, path, linked)
        files.append(
            File.generated(config, _place(path), content=content, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    return files
