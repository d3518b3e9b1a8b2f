"""Results for clients that poll: a run's state is kept, and only what is new in its journal is folded in."""

import functools
import threading

import msgspec

from mobula.runtime.state.run import State
from mobula.runtime.store import RunFolder
from mobula.runtime.views.result import result_of

_RUNS_KEPT = 32


class _Fold:
    def __init__(self) -> None:
        self.state, self.lock = State(), threading.Lock()
        self.encoded, self.as_of = b"", (-1, False)


@functools.lru_cache(_RUNS_KEPT)
def _fold(run_id: str, began: float | None) -> _Fold:
    """`began` tells a run from a deleted one of the same id."""
    return _Fold()


def encoded_result(folder: RunFolder) -> bytes:
    live = folder.live  # first: a run that ends in between must not look as if it had crashed
    with folder.read() as journal:
        fold = _fold(folder.id, journal.at(1).timestamp if journal.last_seq() else None)
        with fold.lock:
            state = fold.state
            for entry in journal.entries(state.seq):
                state.apply(entry)
            if fold.as_of != (state.seq, live):
                fold.encoded = msgspec.json.encode(result_of(state, state.latest, folder.id, live))
                fold.as_of = state.seq, live
            return fold.encoded
