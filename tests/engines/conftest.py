import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gaudi_models.engines.serving import connection
from tests.engines.answers import SILENCE


@pytest.fixture
def serve(monkeypatch):
    """Takes a function from a request's body to a status and an answer; returns the URL and the requests seen."""
    monkeypatch.setattr(connection, "_PAUSE_SECONDS", 0)
    seen, scripts, over = [], [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": "the-model"}]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((self.headers["Authorization"], body))
            if (answer := scripts[0](body)) is SILENCE:
                over.wait()
            else:
                self.reply(*answer)

        def reply(self, status, content, missing=0):
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            if missing is not None:
                self.send_header("Content-Length", str(len(data) + missing))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield lambda script: scripts.append(script) or (f"http://127.0.0.1:{listener.server_port}/v1", seen)
        over.set()
        listener.shutdown()
