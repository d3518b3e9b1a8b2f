"""IPython keeps each value that a cell has shown. A handle kept there would keep its session's actors for ever."""

from collections.abc import Callable

from mobula.notebook.display import shell

_RECENT = ("_", "__", "___")


def forget(stale: Callable[[object], bool]) -> None:
    """Take values out of `Out`, `_1` and `_`. The user's own variables are left alone."""
    if not (ipython := shell()):
        return
    outputs = ipython.user_ns.get("Out", {})
    numbers = [number for number, value in outputs.items() if stale(value)]
    for number in numbers:
        del outputs[number]
    for names in (ipython.user_ns, ipython.user_ns_hidden, vars(ipython.displayhook)):
        for name in (*_RECENT, *(f"_{number}" for number in numbers)):
            if stale(names.get(name)):
                names[name] = None
