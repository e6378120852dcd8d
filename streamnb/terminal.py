"""Users' text on its way to a terminal or a log line."""

_OF_WORDS = "\xa0\u200c\u200d\u202f\u3000"  # Spaces and joiners that ordinary writing has.


def printable(text: object) -> str:
    r"""`text` with its control characters escaped, so that it cannot move the cursor.

    >>> print(printable("fraud\x1b[2J\n"))
    fraud\x1b[2J\n
    """
    return "".join(
        it if it.isprintable() or it in _OF_WORDS else ascii(it)[1:-1] for it in str(text)
    )
