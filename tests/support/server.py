"""`mobula serve` as a subprocess on a free port.

with serving(workspace, {"model": provider.model}, home=home) as server:
    run_id = server.start(prompt="Hello")
    assert server.wait(run_id)["status"] == "completed"
    browser.open(server.link)
"""

import contextlib
import http.client
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from urllib.parse import urlsplit

import yaml
from support.cli import MOBULA
from support.scripts import wait_for

TOKEN = "token-of-the-test-server"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Server:
    def __init__(self, process, printed, token, log):
        self.process, self.printed, self._log = process, printed, log
        self.port = urlsplit(printed).port
        self.token = token or printed.partition("#token=")[2]
        self.url = f"http://127.0.0.1:{self.port}"
        self.link = f"{self.url}/#token={self.token}"

    @property
    def stderr(self):
        return os.pread(self._log.fileno(), 2**20, 0).decode()

    @contextlib.contextmanager
    def open(self, method, path, body=None, headers=None):
        """A dict is sent as JSON. A header given as None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, data, {name: value for name, value in headers.items() if value})
            yield connection.getresponse()

    def request(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            return Reply(response.status, response.headers, response.read().decode())

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body=None, headers=None):
        return self.request("POST", path, body, headers)

    def start(self, **job):
        reply = self.post("/runs", job)
        assert reply.status == 200, reply.text
        return reply.json["run_id"]

    def events(self, run_id, query="", headers=None):
        """Each event as it arrives, until the stream ends."""
        with self.open("GET", f"/runs/{run_id}/events{query}", headers=headers) as response:
            assert response.status == 200, response.read()
            yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: "))

    def result(self, run_id):
        return self.get(f"/runs/{run_id}").json

    def wait(self, run_id):
        """The result, once the run is not live."""
        self.get(f"/runs/{run_id}/events?after={10**12}")
        return self.result(run_id)

    def until(self, run_id, status):
        return wait_for(lambda: (result := self.result(run_id))["status"] == status and result)


@contextlib.contextmanager
def serving(folder, config=None, *, home, token=TOKEN, port=0, options=(), env=None):
    """Serve `folder`, with `config` saved there as server.yaml. With `token=None` the server makes one."""
    command = [MOBULA, "serve", "--port", str(port), *options]
    if config is not None:
        (folder / "server.yaml").write_text(yaml.safe_dump(config))
        command += ["--config", "server.yaml"]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MOBULA_", "OPENAI_", "OTEL_", "RAY_ADDR"))}
    environment = inherited | {"MOBULA_HOME": str(home), "MOBULA_TOKEN": token or ""} | (env or {})
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process,
    ):
        try:
            server = Server(process, process.stdout.readline().decode().strip(), token, log)
            assert server.port, f"The server did not start: {server.stderr}"
            yield server
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
