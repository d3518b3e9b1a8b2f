"""Run the notebooks and save their outputs: python notebooks/refresh.py [NOTEBOOK...]

A live view needs a kernel, so only its static form is saved. That is what GitHub shows.
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def executed(path: Path) -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, store_widget_state=False, record_timing=False, coalesce_streams=True).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    return notebook


if __name__ == "__main__":
    for path in list(map(Path, sys.argv[1:])) or sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(executed(path), path)
