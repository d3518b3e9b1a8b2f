"""Following a run's journal for a widget. It reads only files, so it keeps no session open and no actor alive."""

import queue
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from mobula.api.results import Origin
from mobula.policies.errors import MobulaError
from mobula.runtime.journal import Journal
from mobula.runtime.state.run import State
from mobula.runtime.views.events import PAGE, event_of
from mobula.runtime.views.result import result_of

MOST_FOLLOWED = 16  # a kernel is never told that a view was cleared, so only the newest ones are kept up to date
_LIVE_SECONDS, _STORED_SECONDS = 0.1, 1.0
_STALE = "This view no longer follows the run, since newer ones do. Show it again to see what is new."

_followed: deque["Feed"] = deque(maxlen=MOST_FOLLOWED)


class Feed:
    def __init__(self, origin: Origin, send: Callable[[dict[str, Any]], None]) -> None:
        self._origin, self._send = origin, send
        self._asked: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def send_from(self, seq: int) -> None:
        """Send the events after `seq`, and the result, and then all news."""
        if self not in _followed:
            _followed.append(self)
        self._asked.put(seq)
        if not self._thread or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._pump, name="mobula-widget", daemon=True)
            self._thread.start()

    def _pump(self) -> None:
        try:
            with self._origin.folder.read() as journal:
                self._follow(journal)
        except (OSError, sqlite3.Error, MobulaError) as error:
            self._send({"trouble": f"The run can no longer be read: {error}"})

    def _follow(self, journal: Journal) -> None:
        folder, work = self._origin.folder, self._origin.work
        state, sent, told = State(), self._asked.get(), None
        while True:
            live = folder.live  # first: a run that ends in between must not look as if it had crashed
            while entries := list(journal.entries(min(sent, state.seq), PAGE)):
                for entry in entries:
                    if entry.seq > state.seq:
                        state.apply(entry)
                events = msgspec.to_builtins([event_of(entry) for entry in entries])
                self._send({"after": entries[0].seq - 1, "events": events})
                sent = entries[-1].seq
            if told != (told := (state.seq, live)):
                result = msgspec.structs.replace(result_of(state, state.works[work], folder.id, live), todos=[])
                self._send({"work": work, "result": msgspec.to_builtins(result)})
            if self not in _followed:
                if state.works[work].status != "completed":
                    self._send({"trouble": _STALE})
                return
            try:
                sent, told = self._asked.get(timeout=_LIVE_SECONDS if live else _STORED_SECONDS), None
            except queue.Empty:
                continue
