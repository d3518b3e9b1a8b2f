"""The application on Ray Serve."""

import os
from typing import Any

import msgspec
import ray
from ray import serve
from ray.serve._private import replica
from ray.serve.schema import LoggingConfig

from mobula.policies.errors import MobulaError
from mobula.server import orders
from mobula.server.app import application

NAME = "mobula"


def _keep_on_loopback() -> None:
    """Every replica opens a gRPC port on all interfaces, for a transport that this application does not use."""
    module: Any = replica
    add_port = module.add_port_to_grpc_server  # fail, and serve nothing, if Ray has renamed it
    module.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class Front:
    """The one replica. It holds nothing that a restart would lose."""

    async def __init__(self, socket: str) -> None:  # type: ignore[misc]
        _keep_on_loopback()
        greeting = msgspec.json.decode(await orders.place(socket, orders.Order("greet")), type=orders.Greeting)
        os.environ["MOBULA_HOME"] = greeting.home
        self._socket, self._app = socket, application(socket, greeting.token_digest)

    def __serve_build_asgi_app__(self) -> Any:
        return self._app

    async def attended(self) -> bool:
        try:
            return bool(await orders.place(self._socket, orders.Order("greet")))
        except MobulaError:
            return False


def claim() -> None:
    """A cluster has one Serve instance, whose address is fixed, so only what a killed server left may be replaced."""
    names = list(serve.status().applications)
    if names and (names != [NAME] or _attended()):
        raise MobulaError(f"it serves {', '.join(names)} already, and mobula needs Ray Serve to itself.")
    withdraw()


def withdraw() -> None:
    """Serve's actors are detached, so on a cluster that goes on they would outlive the server."""
    if set(serve.status().applications) - {NAME}:
        serve.delete(NAME)
    else:
        serve.shutdown()  # type: ignore[no-untyped-call]


def _attended() -> bool:
    try:
        return bool(serve.get_app_handle(NAME).attended.remote().result(timeout_s=10))
    except (TimeoutError, ray.exceptions.RayError):
        return False


def deploy(socket: str, host: str, port: int) -> None:
    quiet = LoggingConfig(log_level="WARNING", enable_access_log=False)
    # "EveryNode" means the head and the replica's node, which is this one.
    serve.start(proxy_location="EveryNode", http_options={"host": host, "port": port}, logging_config=quiet)
    front = serve.deployment(
        serve.ingress()(Front),
        ray_actor_options={
            "num_cpus": 0,
            "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        },
        max_ongoing_requests=10_000,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=0.5,
        logging_config=quiet,
    )
    serve.run(front.bind(socket), name=NAME)
