"""Making a long history short: its task, a summary of the middle, and its latest messages."""

from typing import NamedTuple

from mobula.runtime.history import ToolMessage
from mobula.runtime.state.transcript import Transcript, characters_for, render, size_of


class Plan(NamedTuple):
    request: str  # what the model is asked to summarise
    keep: int  # how many of the latest messages stay as they are
    task: str
    room: int  # characters

    def summary(self, text: str, reminder: str) -> str:
        """The task and the reminder are the runtime's to keep, so a poor summary cannot lose them."""
        parts = [
            _shorten(self.task, self.room // 4),
            f"[Your earlier messages were compacted to this summary.]\n{_shorten(text, self.room // 5)}",
            _shorten(reminder, self.room // 8),
        ]
        return "\n\n".join(part for part in parts if part)


def plan(transcript: Transcript, room: int, forced: bool) -> Plan | None:
    """How to bring a history well within `room` tokens, or None if nothing would be gained."""
    messages = transcript.messages
    keep = size = 0
    for count, message in enumerate(reversed(messages[1:]), 1):
        size += size_of(message)
        if size > (room // 4 if keep else room // 2):
            break
        if not isinstance(message, ToolMessage):  # a result cannot be parted from its call
            keep = count
    older = messages[: len(messages) - keep]
    if len(older) < 2 and not forced:
        return None
    characters = characters_for(room)
    return Plan(_shorten(render(older), characters * 3 // 4), keep, transcript.task, characters)


def _shorten(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 3]}\n[…]\n{text[-(most * 2 // 3) :]}"
