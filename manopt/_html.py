"""Tables for notebooks."""

from collections.abc import Iterable, Sequence
from html import escape


def table(caption: str, rows: Iterable[Sequence[str]]) -> str:
    """A small HTML table whose first column names the rows. All text is escaped."""

    def cell(tag: str, text: str) -> str:
        return f'<{tag} style="text-align: left; white-space: pre-line">{escape(text)}</{tag}>'

    lines = [cell("th", name) + "".join(cell("td", text) for text in rest) for name, *rest in rows]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table><caption>{escape(caption)}</caption>{body}</table>"
