"""Delivering a run's events to handlers. They are read from the journal, so no handler can hold up the run."""

import heapq
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from mobula.runtime import protocol as p
from mobula.runtime.store import RunFolder
from mobula.runtime.threads import in_thread
from mobula.runtime.views.events import PAGE, Data, Event, event_of
from mobula.runtime.views.result import iso

_POLL_SECONDS = 0.02
_PATIENCE = 3.0  # seconds for which a finished wait lets handlers catch up
_DELTAS_KEPT = 100_000  # for a slow handler; older ones are dropped, and their text comes with `model.replied`


class Subscribers:
    """A run's handlers. `stream` is told whom to give text deltas, or None while nobody wants them."""

    def __init__(self, folder: RunFolder, stream: Callable[[Callable[[p.Delta], None] | None], object]) -> None:
        self._folder, self._stream = folder, stream
        self._wants_deltas: dict[Subscription, bool] = {}  # replaced, never changed, since two threads read it

    def add(self, handler: Callable[[Event], object], deltas: bool) -> Callable[[], None]:
        subscription = Subscription(handler, self._folder, self._folder.last_seq())
        self._set(self._wants_deltas | {subscription: deltas})

        def unsubscribe() -> None:
            subscription.cancel()
            self._set({other: wants for other, wants in self._wants_deltas.items() if other is not subscription})

        return unsubscribe

    def _set(self, wants_deltas: dict["Subscription", bool]) -> None:
        self._wants_deltas = wants_deltas
        self._stream(self._on_delta if any(wants_deltas.values()) else None)

    def _on_delta(self, delta: p.Delta) -> None:
        for subscription, wants in self._wants_deltas.items():
            if wants:
                subscription.add_delta(delta)

    async def catch_up(self) -> None:
        if self._wants_deltas:
            seq, deadline = self._folder.last_seq(), time.monotonic() + _PATIENCE
            for subscription in self._wants_deltas:
                await in_thread(subscription.catch_up, seq, deadline)

    def finish(self) -> None:
        for subscription in self._wants_deltas:
            subscription.finish()


class Subscription:
    """One handler, on a thread of its own."""

    def __init__(self, handler: Callable[[Event], object], folder: RunFolder, after: int) -> None:
        self._handler, self._folder, self._seq = handler, folder, after
        self._deltas: deque[Event] = deque(maxlen=_DELTAS_KEPT)
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._cancelled = self._finishing = self._has_raised = False
        self._thread = threading.Thread(target=self._pump, name="mobula-events", daemon=True)
        self._thread.start()

    def add_delta(self, delta: p.Delta) -> None:
        self._deltas.append(
            Event(delta.seq, iso(time.time()), "text.delta", delta.session, delta.level, Data(text=delta.text))
        )

    def catch_up(self, seq: int, deadline: float) -> None:
        """Wait until the handler has had all events up to `seq`, but not past the deadline."""
        if threading.current_thread() is not self._thread:
            self._wake.set()
            with self._progress:
                self._progress.wait_for(lambda: self._seq >= seq or self._cancelled, deadline - time.monotonic())

    def cancel(self) -> None:
        self._cancelled = True

    def finish(self) -> None:
        """End once all that is in the journal has been delivered."""
        self._finishing = True

    def _pump(self) -> None:
        while not self._folder.journal.exists():
            if self._cancelled or self._finishing:
                return
            time.sleep(_POLL_SECONDS)
        with self._folder.read() as journal:
            while not self._cancelled:
                finishing = self._finishing
                entries = list(journal.entries(self._seq, PAGE))
                last = entries[-1].seq if entries else self._seq
                deltas = []
                while self._deltas and self._deltas[0].seq <= last:
                    deltas.append(self._deltas.popleft())
                for event in heapq.merge(map(event_of, entries), deltas, key=lambda event: event.seq):
                    self._deliver(event)
                with self._progress:
                    self._seq = last
                    self._progress.notify_all()
                if len(entries) < PAGE:
                    if finishing:
                        return
                    self._wake.wait(_POLL_SECONDS)
                    self._wake.clear()

    def _deliver(self, event: Event) -> None:
        try:
            if not self._cancelled:
                self._handler(event)
        except Exception:
            if not self._has_raised:
                logging.getLogger("mobula").exception("An event handler raised. It goes on getting events.")
            self._has_raised = True
