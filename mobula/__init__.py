"""Teams and fleets of LLM agents as Ray actors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mobula.api.handles import FleetHandle, Handle, TeamHandle
    from mobula.api.results import Result
    from mobula.api.session import Session, resume
    from mobula.policies.errors import InputError, MobulaError
    from mobula.policies.levels import Level
    from mobula.runtime.spec import Agent, Member, Model, Todo
    from mobula.runtime.tools.python import tool
    from mobula.runtime.views.events import Event

__all__ = [
    "Agent", "Event", "FleetHandle", "Handle", "InputError", "Level", "Member", "MobulaError", "Model", "Result",
    "Session", "TeamHandle", "Todo", "resume", "tool",
]  # fmt: skip

# Every actor and every command imports this package, so each name is imported only when it is used.
_HOMES = {
    "api.handles": ("FleetHandle", "Handle", "TeamHandle"),
    "api.results": ("Result",),
    "api.session": ("Session", "resume"),
    "policies.errors": ("InputError", "MobulaError"),
    "policies.levels": ("Level",),
    "runtime.spec": ("Agent", "Member", "Model", "Todo"),
    "runtime.tools.python": ("tool",),
    "runtime.views.events": ("Event",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"mobula.{home}"), name))
    raise AttributeError(f"module 'mobula' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
