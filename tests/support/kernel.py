"""A real Jupyter kernel, with what its cells print and all that its widgets send."""

import contextlib
import queue

from jupyter_client.manager import start_new_kernel

WIDGET = "application/vnd.jupyter.widget-view+json"


class Kernel:
    def __init__(self, manager, client):
        self.manager, self._client = manager, client
        self.widgets, self.sent = {}, {}  # by the widget's id: its state, and its messages
        self._outputs, self._ended = {}, set()

    def begin(self, code):
        return self._client.execute(code, stop_on_error=False)

    def finish(self, cell):
        """The cell's outputs by MIME type, and its error as `traceback`."""
        while cell not in self._ended:
            self._read(40)
        return self._outputs.get(cell, {})

    def run(self, code):
        outputs = self.finish(self.begin(code))
        assert "traceback" not in outputs, outputs["traceback"]
        return outputs

    def value(self, code):
        return self.run(code)["text/plain"]

    def drain(self):
        with contextlib.suppress(queue.Empty):
            while True:
                self._read(0.01)

    def tell(self, widget, content):
        data = {"comm_id": widget, "data": {"method": "custom", "content": content}}
        self._client.shell_channel.send(self._client.session.msg("comm_msg", data))

    def _read(self, seconds):
        message = self._client.get_iopub_msg(timeout=seconds)
        cell, content = message["parent_header"].get("msg_id"), message["content"]
        match message["msg_type"]:
            case "execute_result" | "display_data":
                self._outputs.setdefault(cell, {}).update(content["data"])
            case "error":
                self._outputs.setdefault(cell, {})["traceback"] = "\n".join(content["traceback"])
            case "status" if content["execution_state"] == "idle":
                self._ended.add(cell)
            case "comm_open":
                self.widgets[content["comm_id"]], self.sent[content["comm_id"]] = content["data"]["state"], []
            case "comm_msg" if content["data"]["method"] == "custom":
                self.sent[content["comm_id"]].append(content["data"]["content"])


@contextlib.contextmanager
def started(**options):
    manager, client = start_new_kernel(**options)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
