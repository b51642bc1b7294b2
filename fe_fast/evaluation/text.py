"""Keeps users' names as text in terminals, tables and spreadsheets."""

from collections.abc import Sequence

FORMULA_PREFIXES = ("=", "+", "-", "@")


def escape_text(text: str) -> str:
    """Replaces each character that is not printable, such as a line break or ESC, with its Python escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_csv_text(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from evaluating the cell as a formula."""
    text = escape_text(text)
    return "'" + text if text.lstrip().startswith(FORMULA_PREFIXES) else text


def format_table(rows: Sequence[Sequence[str]], label_count: int = 1) -> str:
    """Aligns the first `label_count` columns to the left, and the others to the right."""
    cells = [[escape_text(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    alignments = ["<" if index < label_count else ">" for index in range(len(widths))]
    template = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(alignments, widths, strict=True))
    return "\n".join(template.format(*row).rstrip() for row in cells)
