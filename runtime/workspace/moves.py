"""Taking files from one version to another, and leaving alone any that someone else has changed."""

from collections.abc import Callable

from msgspec import Struct

from mobula.runtime.workspace.folder import Folder, Version


class Change(Struct, array_like=True):
    """What happens to one path. None stands for no file."""

    before: Version | None
    after: Version | None


def move(
    folder: Folder, changes: dict[str, Change], read: Callable[[Version], bytes], source: Folder | None = None
) -> set[str]:
    """Make each change whose file is still as it was, and return the paths that are now at their new version.

    An opaque version is not stored, so it is copied from `source`, if that still has it.
    """
    arrived = set()
    for path in sorted(changes, key=lambda path: changes[path].after is not None):  # removals make room first
        before, after = changes[path].before, changes[path].after
        present = folder.versions([path]).get(path)
        if present == after:
            pass
        elif present != before:
            continue
        elif after is None:
            folder.remove(path)
        elif folder.obstacles(path):
            continue
        elif not after.opaque:
            folder.write(path, after.mode, read(after))
        elif source and source.versions([path]) == {path: after}:
            folder.copy(path, source)
        else:
            continue
        arrived.add(path)
    return arrived
