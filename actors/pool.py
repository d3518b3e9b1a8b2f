"""The pool that owns all actors. Supervisors lease from it, so no agent owns another's actor, and actors stay warm."""

import asyncio
import time
from collections import Counter
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from mobula.actors import agents
from mobula.actors.local_model import LocalModel
from mobula.actors.placement import Placement
from mobula.actors.supervisor import Supervisor
from mobula.policies.errors import MobulaError
from mobula.policies.levels import Level
from mobula.runtime import protocol as p
from mobula.runtime.link import Link
from mobula.runtime.threads import in_thread

_CLASSES: dict[str, type] = {
    "supervisor": Supervisor, "leader": agents.Leader, "member": agents.Member, "worker": agents.Worker,
}  # fmt: skip
_SPARE_SECONDS = 60.0  # for which an actor that nobody has leased is kept
_MODEL_SECONDS = 600.0  # the same for an embedded model, which is slow to load
_TEND_SECONDS = 2.0


class Shape(NamedTuple):
    """An actor serves one ceiling for all its life."""

    kind: p.ActorKind
    ceiling: Level = Level.RESTRICTED


class Pool:
    def __init__(self, standing: dict[Shape, int] | None = None) -> None:
        """`standing` is how many spare actors of each shape are always kept."""
        self._standing = standing or {}
        self._placement = Placement()
        self._classes: dict[str, Any] = {kind: ray.remote(cls) for kind, cls in _CLASSES.items()}
        self._spares: dict[Shape, list[tuple[Any, float]]] = {}
        self._supervisors: dict[str, Any] = {}  # by their addresses
        self._models: dict[str, tuple[Any, float]] = {}
        self._demands: dict[Link, int] = {}
        self.finished = asyncio.Event()

    def accept(self) -> Link:
        link = Link(lambda request: self._answer(link, request))
        link.closed.add_done_callback(lambda _: self._demands.pop(link, None))
        return link

    async def _answer(self, link: Link, request: p.Body) -> p.Body | None:
        match request:
            case p.Lease():
                await self._lease(request)
            case p.Warm():
                self._warm({Shape(kind, request.ceiling): count for kind, count in Counter(request.kinds).items()})
            case p.Demand():
                self._demands[link] = request.sessions
                return p.Capacity(self._placement.cpus)
            case p.Generate():
                return p.Data(await self._generate(request))
            case p.Ping():
                spares = [actor for shape in self._standing for actor, _ in self._spares.get(shape, ())]
                await asyncio.gather(*(actor.__ray_ready__.remote() for actor in spares), return_exceptions=True)
            case p.Shutdown():
                self.finished.set()
            case _:
                raise MobulaError(f"A pool cannot answer {type(request).__name__}.")
        return None

    def _create(self, shape: Shape) -> Any:
        where = self._placement.at_home() if shape.kind == "supervisor" else self._placement.for_host(shape.ceiling)
        return self._classes[shape.kind].options(max_concurrency=10_000, **where).remote()

    def _warm(self, wanted: dict[Shape, int]) -> None:
        for shape, count in wanted.items():
            spares = self._spares.setdefault(shape, [])
            spares += [(self._create(shape), time.monotonic()) for _ in range(count - len(spares))]

    async def _lease(self, lease: p.Lease) -> None:
        shape = Shape(lease.kind, lease.ceiling)
        actor, reusable = await self._take(shape), False
        try:
            if lease.kind == "supervisor":
                self._supervisors[lease.address] = actor
                reusable = await actor.serve.remote(lease.address, lease.name)
            else:
                supervisor = self._supervisors.get(lease.address)
                reusable = await actor.serve.remote(lease.address, lease.name, supervisor, self._placement.home)
        except RayError as error:
            raise MobulaError(
                f"its actor died ({type(error).__name__}: {str(error).strip().splitlines()[-1]})"
            ) from None
        finally:
            if lease.kind == "supervisor":
                del self._supervisors[lease.address]
            if reusable:
                self._spares.setdefault(shape, []).append((actor, time.monotonic()))
            else:
                ray.kill(actor)

    async def _take(self, shape: Shape) -> Any:
        """A spare actor may have died while it waited, which must not count against the session that gets it."""
        while spares := self._spares.get(shape):
            actor, _ = spares.pop()
            try:
                await actor.__ray_ready__.remote()
            except RayError:
                continue
            return actor
        return self._create(shape)

    async def _generate(self, request: p.Generate) -> bytes:
        actor: Any = self._models[request.model][0] if request.model in self._models else None
        if actor is None:
            options = {"max_concurrency": 32, "max_restarts": -1, "max_task_retries": 1, **self._placement.at_home()}
            actor = ray.remote(LocalModel).options(**options).remote(request.model)
        self._models[request.model] = actor, time.monotonic()
        try:
            return bytes(await actor.generate.remote(request.request))
        except RayError:
            raise MobulaError(f"The process of local:{request.model} died. It may have run out of memory.") from None

    async def tend(self) -> None:
        """Follow the cluster's nodes, and end the actors that have been spare for too long."""
        while True:
            self._warm(self._standing)
            await asyncio.sleep(_TEND_SECONDS)
            await in_thread(self._placement.refresh)
            now = time.monotonic()
            for shape, spares in self._spares.items():
                while len(spares) > self._standing.get(shape, 0) and now - spares[0][1] > _SPARE_SECONDS:
                    ray.kill(spares.pop(0)[0])
            for name, (actor, used) in list(self._models.items()):
                if now - used > _MODEL_SECONDS and not self._demands and not self._standing:
                    ray.kill(actor)
                    del self._models[name]
