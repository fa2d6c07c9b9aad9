"""Putting the engine together, behind an HTTP server on loopback."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from losscheck.probes.circuits import CONTEXT_LENGTH
from losscheck.reference.engine.api import Api, Json
from losscheck.reference.engine.blocks import BlockPool
from losscheck.reference.engine.model import Model
from losscheck.reference.engine.requests import Sequence
from losscheck.reference.engine.sampler import Sampler
from losscheck.reference.engine.scheduler import Scheduler


@dataclass(frozen=True)
class Parts:
    model: type[Model] = Model
    pool: type[BlockPool] = BlockPool
    sampler: type[Sampler] = Sampler
    scheduler: type[Scheduler] = Scheduler
    api: type[Api] = Api
    context: int = CONTEXT_LENGTH
    blocks: int = 2048  # four whole contexts; it must hold one


@contextmanager
def serve(
    target: str | Path,
    draft: str | Path | None = None,
    *,
    dtype: str = "float32",
    port: int = 0,
    parts: Parts = Parts(),
) -> Iterator[str]:
    """The URL of a server in this process, until the block ends. The paths are a probe's."""
    model = parts.model(
        Path(target), Path(draft) if draft else None, dtype, parts.blocks, parts.context
    )
    api = parts.api(parts.scheduler(model, parts.pool(parts.blocks), parts.sampler()), str(target))
    with _Server(("127.0.0.1", port), partial(_Handler, api)) as server:
        for job in (api.work, partial(server.serve_forever, poll_interval=0.05)):
            threading.Thread(target=job, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            api.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def __init__(self, api: Api, *arguments: Any) -> None:
        self.api = api
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass

    def do_GET(self) -> None:
        page = self.api.page(self.path)
        self._send(404 if page is None else 200, page or "")

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/completions":
            self._send(404, "")
            return
        try:
            params = self.api.parse(json.loads(body))
        except ValueError as error:
            self._send(400, {"error": {"message": str(error), "code": 400}})
            return
        sequences = self.api.submit(params)
        if params.stream:
            self._stream(sequences)
        else:
            self._send(200, self.api.whole(sequences))

    def _send(self, status: int, body: Json | str) -> None:
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response_only(status)
        self.send_header(
            "Content-Type", "text/plain" if isinstance(body, str) else "application/json"
        )
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, sequences: list[Sequence]) -> None:
        """A write fails once the client has hung up, which cancels what is left."""
        try:
            self.send_response_only(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Connection", "close")
            self.end_headers()
            for chunk in self.api.chunks(sequences):
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        finally:
            for sequence in sequences:
                sequence.cancelled = True
