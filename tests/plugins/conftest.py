import json

import pytest


@pytest.fixture
def tree(tmp_path):
    """Writes a folder of files, each given as text, bytes or JSON data, and returns its path."""

    def write(name, files=None):
        (tmp_path / name).mkdir(exist_ok=True)
        for path, content in (files or {}).items():
            file = tmp_path / name / path
            file.parent.mkdir(parents=True, exist_ok=True)
            content = content if isinstance(content, str | bytes) else json.dumps(content)
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write
