"""Users' text on its way to a terminal or a log line."""


def printable(text: object) -> str:
    r"""`text` with its control characters escaped, so that it cannot move the cursor.

    >>> print(printable("fraud\x1b[2J\n"))
    fraud\x1b[2J\n
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
