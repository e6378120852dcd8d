"""The manual's examples and tables, so that tests can hold the product to them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text(page), re.MULTILINE | re.DOTALL)


def table_rows(page):
    """The cells of every row of every table, without backticks."""
    rows = re.findall(r"^\| (.*) \|$", text(page), re.MULTILINE)
    return [row.replace("`", "").split(" | ") for row in rows]


def in_code(page):
    """All that is between single backticks."""
    return set(re.findall(r"`([^`\n]+)`", text(page)))
