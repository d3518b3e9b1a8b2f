"""A run's own git directory, which keeps file contents, applies ignore rules, and makes diffs and merges.

Git never reads or writes a working file here: contents pass through pipes, so no attribute, filter or line-ending rule
can change a byte. It sees no configuration but ours.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from mobula.policies.errors import MobulaError
from mobula.runtime.workspace.folder import Folder, Manifest, Stamps, Version, blob_id, is_plain, parents
from mobula.runtime.workspace.records import load, locked, save

_SETTINGS = ("core.quotePath=false", "core.protectNTFS=false", "core.attributesFile=", "pack.compression=1")
_MAX_SECONDS = 600
_MARKERS = (b"<<<<<<< this todo", b">>>>>>> the workspace")


def has_markers(data: bytes) -> bool:
    return any(line in _MARKERS for line in data.splitlines())


class GitStore:
    def __init__(self, run_dir: Path, workspace: Path, hidden: Sequence[str]) -> None:
        self.run_dir = run_dir.resolve()
        self.workspace = Folder(root := workspace.resolve())
        places = {self.run_dir, *(Path(place).resolve() for place in hidden)}
        self._hidden = tuple(f"{place.relative_to(root)}/" for place in places if root in place.parents)
        self._dir = self.run_dir / "git"

    def hides(self, path: str) -> bool:
        return f"{path}/".startswith(self._hidden)

    def scan(self, also: Iterable[str] = ()) -> Manifest:
        """Store the workspace. The paths in `also` are covered even if a rule has come to ignore them."""
        paths = {path for _, files in self._repositories(self.workspace) for path in files}.union(also)
        before = dict(self._stamps)
        with self._importer({version.blob for _, version in before.values()}) as keep:
            found = self.workspace.versions((p for p in paths if not self.hides(p)), stamps := dict(before), keep)
        if stamps != before:  # only now, as a stamp promises that the content is stored
            self._stamps = stamps
            save(self._dir / "stamps", stamps)
        return found

    def scan_checkout(self, folder: Folder, base: Manifest) -> Manifest:
        paths = {path for _, files in self._repositories(folder) for path in files}
        return self.store(folder, paths.union(base), {version.blob for version in base.values()})

    def store(self, folder: Folder, paths: Iterable[str], known: set[str]) -> Manifest:
        with self._importer(known) as keep:
            return folder.versions(paths, keep=keep)

    def ignored(self) -> list[str]:
        """The files and whole folders of the workspace that its rules ignore."""
        found = {
            prefix + path.rstrip("/")
            for prefix, _ in self._repositories(self.workspace)
            for path in self._list(self.workspace, prefix, "--ignored", "--directory")
        }
        # Git also names a folder that merely holds nothing else, and then it names the contents as well.
        return sorted(found - {above for path in found for above in parents(path)})

    @contextmanager
    def reader(self) -> Iterator[Callable[[Version], bytes]]:
        with self._start("cat-file", "--batch") as (process, requests):

            def read(version: Version) -> bytes:
                assert process.stdout
                requests.write(f"{version.blob}\n".encode())
                requests.flush()
                if len(header := process.stdout.readline().split()) != 3:
                    raise MobulaError(f"A saved file is missing from {self._dir}. Restore that folder from a backup.")
                return process.stdout.read(int(header[2]) + 1)[:-1]

            yield read

    def merge(self, base: bytes, ours: bytes, theirs: bytes) -> tuple[str, bool]:
        """The stored three-way merge of texts, and whether it is free of conflict markers."""
        with tempfile.TemporaryDirectory(dir=self._dir) as temp:
            files = [Path(temp, name) for name in ("ours", "base", "theirs")]
            for file, data in zip(files, (ours, base, theirs), strict=True):
                file.write_bytes(data)
            labels = ["-L", _MARKERS[0][8:].decode(), "-L", "base", "-L", _MARKERS[1][8:].decode()]
            done = self._run("merge-file", "--stdout", *labels, *map(str, files), ok=range(128))
        return self._put(done.stdout), done.returncode == 0

    def mark(self, ours: bytes, theirs: bytes) -> str:
        """The stored text that offers a choice between two whole files."""
        first, second = (text if text[-1:] in (b"", b"\n") else text + b"\n" for text in (ours, theirs))
        return self._put(b"%s\n%s=======\n%s%s\n" % (_MARKERS[0], first, second, _MARKERS[1]))

    def diff(self, before: Manifest, after: Manifest) -> str:
        trees = []
        with tempfile.TemporaryDirectory(dir=self._dir) as temp:
            for number, manifest in enumerate((before, after)):
                index = Path(temp, str(number))
                entries = "".join(f"{v.mode:o} {v.blob}\t{path}\0" for path, v in sorted(manifest.items()))
                self._run("update-index", "-z", "--index-info", data=os.fsencode(entries), index=index)
                trees.append(self._run("write-tree", index=index).stdout.decode().strip())
        return self._run("diff-tree", "--patch", *trees).stdout.decode(errors="backslashreplace")

    @cached_property
    def _stamps(self) -> Stamps:
        return load(self._dir / "stamps", Stamps) or {}

    def _put(self, data: bytes) -> str:
        with self._importer(set()) as keep:
            keep(blob := blob_id(data), data)
        return blob

    def _repositories(self, folder: Folder) -> Iterator[tuple[str, list[str]]]:
        """The folder and each repository nested in it, with the paths that its own rules do not ignore."""
        pending = {""}
        while pending:
            prefix = pending.pop()
            paths = self._list(folder, prefix)
            index = folder.root / prefix / ".git/index"
            if folder is self.workspace and index.is_file():
                with suppress(MobulaError):  # a split or sparse index cannot be read apart from its repository
                    paths += self._list(folder, prefix, "--ignored", "--cached", index=index)
            pending.update(prefix + path for path in paths if path.endswith("/") and is_plain(path[:-1]))
            yield prefix, [prefix + path for path in paths]

    def _list(self, folder: Folder, prefix: str, *options: str, index: Path | None = None) -> list[str]:
        root = folder.root / prefix
        command = ["--work-tree=.", "ls-files", "-z", "--exclude-standard", "--exclude=__pycache__/", *options]
        if not index:
            command.append("--others")
        if folder is self.workspace:
            inside = [place.removeprefix(prefix)[:-1] for place in self._hidden if place.startswith(prefix)]
            command += ["--exclude=/" + re.sub(r"([\\*?\[ ])", r"\\\1", place) for place in inside]
            if (rules := root / ".git/info/exclude").is_file():
                command.append(f"--exclude-from={rules}")
        return os.fsdecode(self._run(*command, cwd=root, index=index).stdout).split("\0")[:-1]

    @contextmanager
    def _importer(self, known: set[str]) -> Iterator[Callable[[str, bytes], None]]:
        """Store contents in one pack. Git starts only when there is something new."""
        with ExitStack() as stack:
            pipe = None

            def keep(blob: str, data: bytes) -> None:
                nonlocal pipe
                if blob not in known:
                    known.add(blob)
                    pipe = pipe or stack.enter_context(self._start("fast-import", "--quiet", "--depth=0"))[1]
                    pipe.write(b"blob\ndata %d\n%s\n" % (len(data), data))

            yield keep

    @cached_property
    def _command(self) -> list[str]:
        if not (git := shutil.which("git")):
            raise MobulaError(
                "mobula needs git to keep a copy of the workspace before it changes files, and there is none on PATH. "
                "Install it, for example with `apt install git`."
            )
        for name in ("objects", "refs"):  # with HEAD, these are all that a git directory needs
            (self._dir / name).mkdir(parents=True, exist_ok=True)
        with locked(self._dir / "lock"):
            if not (self._dir / "HEAD").exists():
                (self._dir / "HEAD.new").write_text("ref: refs/heads/main\n")
                (self._dir / "HEAD.new").replace(self._dir / "HEAD")
        return [git, "--bare", *(word for setting in _SETTINGS for word in ("-c", setting))]

    def _environment(self, index: Path | None = None) -> dict[str, str]:
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._dir),
            "GIT_INDEX_FILE": str(index or self._dir / "no-index"),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            # fast-import frees zlib's state after each file, and glibc would return it to the kernel each time.
            "MALLOC_TRIM_THRESHOLD_": str(2**24),
        }

    def _run(
        self, *words: str, data: bytes = b"", cwd: Path | None = None, index: Path | None = None, ok: range = range(1)
    ) -> subprocess.CompletedProcess[bytes]:
        try:
            done = subprocess.run(
                [*self._command, *words],
                input=data,
                capture_output=True,
                cwd=cwd or self._dir,
                env=self._environment(index),
                timeout=_MAX_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise MobulaError(f"git ran for more than {_MAX_SECONDS} s. Put large folders in .gitignore.") from None
        if done.returncode not in ok:
            raise _failure(done.stderr)
        return done

    @contextmanager
    def _start(self, *words: str) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
        command, pipe = [*self._command, *words], subprocess.PIPE
        with tempfile.TemporaryFile(dir=self._dir) as errors:
            process = subprocess.Popen(command, -1, None, pipe, pipe, errors, cwd=self._dir, env=self._environment())
            with suppress(BrokenPipeError), process:
                assert process.stdin
                yield process, process.stdin
                process.communicate()
            if process.wait():
                errors.seek(0)
                raise _failure(errors.read())


def _failure(errors: bytes) -> MobulaError:
    return MobulaError(f"git failed: {errors.decode(errors='replace').strip()[-1000:]}")
