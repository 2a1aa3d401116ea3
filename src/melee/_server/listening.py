"""Opens the sockets that a server listens on, or takes over those of a `melee dev` that has restarted."""

from __future__ import annotations

import contextlib
import errno
import os

from .._base import INHERITED_SOCKETS, Error, socket, system


def open_listeners(host: str, port: int) -> list[socket.socket]:
    """Listens on one port at each address of a host, since a client may try any of them."""
    if inherited := os.environ.pop(INHERITED_SOCKETS, ""):
        listeners = [socket.socket(fileno=int(descriptor)) for descriptor in inherited.split()]
    else:
        try:
            listeners = _bind_all(host, port)
        except (OSError, OverflowError, UnicodeError) as error:
            if getattr(error, "errno", None) == errno.EADDRINUSE:
                cause = f"Port {port} is already in use. Stop what is using it, or choose another with --port."
            else:
                cause = f"Cannot listen on {host} port {port}: {error}. Choose another with --host or --port."
            raise Error(cause) from None
    for listener in listeners:
        listener.set_inheritable(False)
        listener.setblocking(False)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
    return listeners


def _bind_all(host: str, port: int) -> list[socket.socket]:
    # Browsers take localhost for both loopback addresses, whatever /etc/hosts says (RFC 6761).
    names = ["127.0.0.1", "::1"] if host.lower() == "localhost" else [host.strip("[]") or "0.0.0.0"]
    found = [each for name in names for each in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    listeners: list[socket.socket] = []
    with contextlib.ExitStack() as undo:
        for family, (address, _, *scope) in sorted({(each[0], each[4]) for each in found}):
            try:
                where = (address, listeners[0].getsockname()[1] if listeners else port, *scope)
                if port and family not in {each.family for each in listeners}:
                    system.refuse_shared_port(family, port)
                listeners.append(undo.enter_context(socket.create_server(where, family=family, backlog=4096)))
            except OSError as error:  # one address is enough on a machine that lacks the others, as with no IPv6
                if not listeners or (error.errno == errno.EADDRINUSE and port):
                    raise
        undo.pop_all()
    return listeners
