"""Marks for tests that need bubblewrap."""

import os

import pytest

from mobula.runtime.workspace import sandbox

_problem = sandbox.unavailable()
needs_sandbox = pytest.mark.skipif(bool(_problem) and not os.environ.get("CI"), reason=str(_problem))
