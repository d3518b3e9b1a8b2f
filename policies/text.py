"""Making text from elsewhere fit to pass on."""


def encodable(text: str) -> str:
    """With `?` for each surrogate, such as a file name that is not UTF-8 holds."""
    return text.encode(errors="replace").decode()


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"
