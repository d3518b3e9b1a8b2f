"""The actor that holds the embedded model."""

from mobula.runtime.models.engine import Engine


class LocalModel:
    """One copy of the weights, for all the sessions of all the runs that share a pool."""

    def __init__(self, name: str) -> None:
        self._engine = Engine(name)

    def generate(self, request: bytes) -> bytes:
        return self._engine.generate(request)
