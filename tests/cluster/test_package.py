"""A wide worktree fleet on code that was not written for it: a copy of jsonschema, whose wheel ships its tests."""

import ast
import re
import shutil
from pathlib import Path

import jsonschema
from support.nodes import Machine, nodes_of, write
from support.provider import call
from support.scripts import cast, steps, todo


def test_twenty_todos_on_two_nodes_edit_one_file_and_the_packages_tests_pass(network, provider):
    head, *others = (Machine(network, name) for name in ("head", "one", "two"))
    address = head.start_head("--num-cpus=0", "--include-dashboard=false")
    for machine in others:
        machine.join(address, num_cpus=1)
    copy = head.disk / "work/jsonschema"
    shutil.copytree(Path(jsonschema.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__", "benchmarks"))
    source = (copy / "_keywords.py").read_text()
    lines = {found[1]: found[0] for found in list(re.finditer(r"^def (\w+)\(.*\):\n", source, re.MULTILINE))[:20]}

    def document(name, line):
        edit = call("edit", path="jsonschema/_keywords.py", old_str=line, new_str=f'{line}    """Check {name}."""\n')
        return steps(edit, "Done.")

    provider.script = cast(**{name: document(name, line) for name, line in lines.items()})
    todos = [todo(name, check=f"grep -qF 'Check {name}.' jsonschema/_keywords.py") for name in lines]
    job = {"model": provider.model, "fleet": {"todos": todos, "concurrency": 20, "isolation": "worktree"}}
    work = write(head, {"job.json": job})
    head.check("mobula", "run", work / "job.json", "--run-id", "run", "--address", address)

    assert set(nodes_of(head, "run").values()) == {machine.node_id for machine in others}
    functions = [f for f in ast.parse((copy / "_keywords.py").read_text()).body if isinstance(f, ast.FunctionDef)]
    assert [ast.get_docstring(f) for f in functions if f.name in lines] == [f"Check {name}." for name in lines]
    assert len(lines) == 20
    modules = [f"jsonschema.tests.test_{name}" for name in ("validators", "types", "format", "utils")]
    head.check("env", "-C", work, "python", "-m", "unittest", *modules)
