"""Building and reading folders in tests. A str is a file's text, and a Path is a symlink's target."""

import os
import subprocess
from pathlib import Path

ODD = {
    "crlf.txt": "one\r\ntwo\r\n",
    ".gitattributes": "* text=auto eol=lf ident filter=spy diff=spy\n",
    "ident.txt": "$Id: kept $\n",
    "binary": "\0\1\2",
    "empty": "",
    '-a "b"\\ *\n.txt': "odd name\n",
    ":(glob)é/日本.txt": "magic\n",
    "git~1": "short name\n",
    "latin-\udce9": "not UTF-8 \udce9\n",
    "link": Path("crlf.txt"),
    "dangling": Path("../nowhere"),
}


def put(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, Path) or path.is_symlink():
            path.unlink(missing_ok=content is not None)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            path.write_bytes(os.fsencode(content))
    return root


def contents(root):
    return {
        str(path.relative_to(root)): path.readlink() if path.is_symlink() else os.fsdecode(path.read_bytes())
        for path in root.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def git(root, *words, **options):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(command, cwd=root, env=environment, check=True, capture_output=True, **options)
