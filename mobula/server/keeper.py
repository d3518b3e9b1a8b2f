"""A keeper whose cluster also answers HTTP: `python -m mobula.server.keeper ORDERS HOST PORT FOLDER`."""

import contextlib
import os
import shutil
import sys

from mobula.actors import keeper


def main() -> None:
    orders, host, port = (sys.argv.pop(1) for _ in range(3))
    parent, leaving = os.getppid(), contextlib.ExitStack()

    @leaving.callback
    def clear_up_after_killed_parent() -> None:
        if os.getppid() != parent:
            shutil.rmtree(os.path.dirname(orders), ignore_errors=True)

    def arrive(joined: bool) -> None:
        from mobula.server import deployment  # which imports Ray, whose settings the keeper has made by now

        if joined:
            deployment.claim()
            leaving.callback(deployment.withdraw)
        deployment.deploy(orders, host, int(port))

    keeper.main(arrive, leaving.close)


if __name__ == "__main__":
    main()
