"""What melee asks of macOS, with Linux's kernel standing in for it behind macOS's names and numbers."""

import socket
import sys

import pytest
from support import with_prelude

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it translates macOS's calls into Linux's")

MACOS = """
    import fcntl, os, socket, struct, sys
    import trio  # which is to go on taking this for Linux

    F_FULLFSYNC, F_OFD_SETLK = 51, 90
    linux = {"fcntl": fcntl.fcntl, "lock": fcntl.F_OFD_SETLK, "fsync": os.fsync, "bind": socket.socket.bind}

    def sync(kind, descriptor):
        with open("syncs", "a") as log:
            print(kind, os.readlink(f"/proc/self/fd/{descriptor}"), file=log)
        linux["fsync"](descriptor)

    def control(descriptor, command, *args):
        if command == F_FULLFSYNC:
            return sync("full", descriptor)
        if command == F_OFD_SETLK:
            start, length, pid, kind, whence = struct.unpack("qqihh", args[0])
            return linux["fcntl"](descriptor, linux["lock"], struct.pack("hhqqi4x", kind, whence, start, length, pid))
        return linux["fcntl"](descriptor, command, *args)

    def bind(sock, address):
        if address[0] != "0.0.0.0":  # only the very same address is in use
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        linux["bind"](sock, address)

    sys.platform = "darwin"
    fcntl.fcntl, fcntl.F_FULLFSYNC, socket.socket.bind = control, F_FULLFSYNC, bind
    os.fsync = lambda descriptor: sync("plain", descriptor)
    del fcntl.F_OFD_SETLK, os.fdatasync, os.posix_fallocate
"""
APP = """
    import contextlib, sqlite3
    import melee

    app = melee.App()

    class Tally(melee.Durable):
        total = melee.stored(0)

        def add(self):
            self.total += 1
            return self.total

        def make(self, count):
            for number in range(count):
                Tally.get(str(number)).add()

    @app.post("/add")
    def add(request):
        app.db.exec("CREATE TABLE IF NOT EXISTS rows (n); INSERT INTO rows VALUES (1)")
        return [Tally.get("a").add(), len(app.db.query("SELECT * FROM rows"))]

    @app.post("/read")
    def read(request):
        for name in ("store", "app"):
            with contextlib.closing(sqlite3.connect(f".melee/{name}.sqlite")) as db:
                db.execute("SELECT * FROM sqlite_schema").fetchall()
"""
ON_MACOS = with_prelude("import macos")


@pytest.fixture(autouse=True)
def files(project):
    project.write("macos.py", MACOS)
    project.write("app.py", APP)


def test_reading_the_databases_with_sqlite3_in_the_servers_process_does_no_harm(project):
    server = project.start(program=ON_MACOS)
    for count in range(1, 6):
        assert server.post("/add").json() == [count, count]
        assert server.post("/read").status == 204
    server.kill()
    assert project.start().post("/add").json() == [6, 6]


@pytest.mark.parametrize("command", [["call", "Tally", "a", "make", "300"], ["backup"]], ids=["a stop", "a backup"])
@pytest.mark.slow
def test_many_files_get_a_plain_sync_each_and_a_full_one_follows(project, command):
    if command == ["backup"]:
        assert project.melee("call", "Tally", "a", "make", "300").returncode == 0
    assert project.run(*ON_MACOS, *command).returncode == 0
    syncs = [line.split(" ", 1) for line in (project.root / "syncs").read_text().splitlines()]
    of_objects = [kind for kind, path in syncs if "/objects/Tally/" in path]
    assert set(of_objects) == {"plain"} and len(of_objects) >= 300
    last = max(index for index, (kind, _) in enumerate(syncs) if kind == "plain")
    assert any(kind == "full" and not path.endswith("-wal") for kind, path in syncs[last:])
    assert sum(kind == "full" and not path.endswith("-wal") for kind, path in syncs) < 40


def test_a_port_that_another_program_has_at_every_address_is_in_use(project):
    with socket.socket() as other:  # it only binds, so nothing listens beyond loopback
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        other.bind(("0.0.0.0", 0))
        port = other.getsockname()[1]
        refused = project.run(*ON_MACOS, "dev", "--port", str(port), timeout=15)
    assert refused.returncode == 1 and f"Port {port} is already in use" in refused.stderr
