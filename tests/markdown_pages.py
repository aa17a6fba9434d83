"""Parses the Markdown pages for the tests of the documentation."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


class CodeBlock(NamedTuple):
    language: str
    source: str


def parse_page(path):
    """Return the page's block-level tokens."""
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def read_code_blocks(path):
    """Return the page's fenced and indented code blocks."""
    tokens = (token for token in parse_page(path) if token.type in ("fence", "code_block"))
    return [CodeBlock(token.info, token.content) for token in tokens]
