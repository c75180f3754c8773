"""Text and tables for a terminal."""

import unicodedata

MISSING = "–"


def printable(text: str) -> str:
    """Spell out what a terminal would obey rather than show."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def speed(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 10 else f"{per_second:.2g}"


def table_lines(columns: list[list[str]]) -> list[str]:
    """Each column begins with its heading."""
    return ["  ".join(cells).rstrip() for cells in zip(*map(_padded, columns), strict=True)]


def _padded(column: list[str]) -> list[str]:
    cells = [printable(cell) for cell in column]
    width = max(map(_width, cells))
    cells.insert(1, "-" * width)
    return [cell + " " * (width - _width(cell)) for cell in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if not unicodedata.combining(char)
    )
