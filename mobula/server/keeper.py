"""A keeper whose cluster also answers HTTP: `python -m mobula.server.keeper ORDERS HOST PORT FOLDER`."""

import os
import shutil
import sys

from mobula.actors import keeper


def main() -> None:
    orders, host, port = (sys.argv.pop(1) for _ in range(3))
    parent, deployed_on_shared_cluster = os.getppid(), False

    def arrive(joined: bool) -> None:
        nonlocal deployed_on_shared_cluster
        from mobula.server import deployment

        deployment.claim()
        deployed_on_shared_cluster = joined
        deployment.deploy(orders, host, int(port))

    def leave() -> None:
        if deployed_on_shared_cluster:  # Serve's actors are detached, so they would outlive this process
            from ray import serve

            serve.shutdown()
        if os.getppid() != parent:  # it was killed, and could not clean up
            shutil.rmtree(os.path.dirname(orders), ignore_errors=True)

    keeper.main(arrive, leave)


if __name__ == "__main__":
    main()
