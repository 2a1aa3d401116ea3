import json
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import REPO


@pytest.fixture
def example(project):
    """A copy of the example, for a real server."""
    shutil.copy(REPO / "app.py", project.root)
    for folder in ("lib", "db", "views", "public"):
        shutil.copytree(REPO / folder, project.root / folder)
    return project


@pytest.fixture
def feed():
    """A server that gives each request its `status`, `headers` and `body`, or else `trickle` and more without end."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.add(self.path)
            server.logins[self.path] = self.headers["Authorization"]
            if server.trickle:
                with suppress(OSError):
                    self.wfile.write(server.trickle)
                    while not done.wait(0.01):
                        self.wfile.write(b" ")
                return
            self.send_response(200 if self.path.startswith("/moved") else server.status)
            for header in server.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(server.body)

        def log_message(self, *args):
            pass

    done = threading.Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.status, server.headers = f"http://127.0.0.1:{server.server_port}/", 200, {}
        server.body = json.dumps([{"title": "Sports <day>", "starts_at": "2030-05-17T14:00"}]).encode()
        server.paths, server.logins, server.trickle = set(), {}, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        done.set()
        server.shutdown()
