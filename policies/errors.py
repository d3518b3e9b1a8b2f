"""The errors that mobula raises on purpose. Their text is for people and models, so none needs a traceback."""

from collections.abc import Iterable

Place = tuple[str | int, ...]


class MobulaError(Exception):
    """Something that mobula could not do."""


class InputError(MobulaError, ValueError):
    """Bad input, found before anything started. `place` is the path of keys and indexes to the value at fault."""

    def __init__(self, message: str, place: Place = ()) -> None:
        super().__init__(message, place)
        self.message, self.place = message, place

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.place).lstrip(".")
        return f"{path}: {self.message}" if path else self.message

    def within(self, *outer: str | int) -> "InputError":
        return InputError(self.message, (*outer, *self.place))


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else lists them."""
    from difflib import get_close_matches

    words = list(known)
    if nearest := get_close_matches(wrong.lower(), words, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listing(words)}." if words else "There are none."


def listing(words: Iterable[str], most: int = 30) -> str:
    items = list(words)
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
