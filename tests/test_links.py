"""Every relative link of the manual leads somewhere, in plain Markdown and on the site."""

import re
import subprocess
import sys
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tools.markup import anchor

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


class Page(HTMLParser):
    """The links and the anchors of an HTML or a Markdown file."""

    def __init__(self, path):
        super().__init__()
        self.links, self.fetched, self.anchors = [], [], set()
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".md":
            markdown = MarkdownIt("commonmark").enable("table")
            tokens = markdown.parse(text)
            for opening, heading in pairwise(tokens):
                if opening.type == "heading_open":
                    self.add_heading("".join(child.content for child in heading.children))
            text = markdown.render(text)
        self.feed(text)

    def add_heading(self, title):
        names = (anchor(title) + (f"-{n}" if n else "") for n in range(len(self.anchors) + 1))
        self.anchors.add(next(name for name in names if name not in self.anchors))

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src", "srcset"):
                (self.links if tag == "a" else self.fetched).append(value)


def broken_links(path, pages):
    """`pages` keeps the files that were parsed already."""

    def page(file):
        return pages.get(file) or pages.setdefault(file, Page(file))

    for link in dict.fromkeys(page(path).links + page(path).fetched):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = (path.parent / unquote(url.path)).resolve() if url.path else path
        has_anchor = url.fragment and target.suffix in (".md", ".html")
        if not target.exists() or (has_anchor and unquote(url.fragment) not in page(target).anchors):
            yield link


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_no_link_is_broken(path):
    assert list(broken_links(path, {})) == []


def test_a_broken_link_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("# `--where` and views\n## Again\n## Again\n```\n# Code\n```\n")
    good = ["other.md", "other.md#--where-and-views", "other.md#again-1", "#top", "https://example.org/x"]
    bad = ["gone.md", "other.md#code", "#bottom"]
    links = " ".join(f"[text]({link})" for link in good + bad)
    (page := tmp_path / "page.md").write_text(f"# Top\n{links} `[code](no.md)` ![picture](gone.png)")
    assert list(broken_links(page, {})) == [*bad, "gone.png"]


def test_the_site_builds_with_whole_links_and_fetches_nothing(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    pages = {}
    for path in set(tmp_path.rglob("*.html")) - {tmp_path / "404.html"}:  # Its links are for a server.
        assert list(broken_links(path, pages)) == [], path
        assert [link for link in pages[path].fetched if urlsplit(link).netloc] == [], path
    for path in tmp_path.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )["']?(https?:)?//""", path.read_text()), path
    assert "import tokenmill" in (tmp_path / "repository/examples/first_batch.py.html").read_text()
    assert {"repository/index.html", "repository/examples.html"} <= set(pages[tmp_path / "index.html"].links)
