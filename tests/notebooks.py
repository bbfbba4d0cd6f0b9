"""Runs a notebook in a kernel of its own, as Jupyter would."""

import os

import nbformat
from nbclient import NotebookClient


class _Client(NotebookClient):
    def process_message(self, message, cell, cell_index):
        if message["msg_type"] == "update_display_data":
            self.updates.append(message["content"]["data"]["text/html"])
        return super().process_message(message, cell, cell_index)


def executed(cells, folder):
    """The notebook of these cells of code with their outputs, and the pages that replaced an output meanwhile."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = _Client(notebook, kernel_name="python3", timeout=600, resources={"metadata": {"path": folder}})
    client.updates = []
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    return client.execute(env=environment | {"IPYTHONDIR": str(folder)}), client.updates


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]
