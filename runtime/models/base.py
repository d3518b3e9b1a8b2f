"""What the rest of mobula knows of a model."""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct

from mobula.policies.levels import Level
from mobula.runtime.history import Message, Reply, Tokens

Provider = Literal["openai", "responses", "anthropic", "local"]


class Endpoint(Struct, frozen=True):
    """A model with its defaults and environment applied. It holds a key, so it is never stored."""

    provider: Provider
    model: str  # without the provider's prefix
    url: str  # the base URL; empty for `local`
    key: str | None
    ceiling: Level
    context_tokens: int
    max_output_tokens: int | None

    def __repr__(self) -> str:
        return f"{self.provider}:{self.model}"


class Fault(Struct, omit_defaults=True):
    """Why one attempt gave no reply, in one line that names the server.

    transient: try again. rate_limit: try again, and slow everyone who uses this endpoint. unreachable: no connection.
    timeout: no progress. quota: the account is empty. overflow: the history is too long. fatal: retrying is no use.
    """

    kind: Literal["transient", "rate_limit", "unreachable", "timeout", "quota", "overflow", "fatal"]
    message: str
    retry_after: float | None = None


class ModelError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class Conversation(Protocol):
    """One history with one model, system prompt and set of tools. Each message is encoded once, as it is added."""

    def add(self, message: Message) -> None: ...

    async def ask(
        self, *, timeout: float, max_tokens: int | None = None, on_text: Callable[[str], None] | None = None
    ) -> tuple[Reply, Tokens]:
        """Make one attempt, or raise `ModelError`. The reply is not added. `timeout` is for time without progress."""
        ...
