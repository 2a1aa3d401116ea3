"""Imports that wait for their first use, so that a command pays only for what it needs.

A module takes `trio` and its kin from here. Each is a stand-in, which imports the real module at its first use.
"""

from __future__ import annotations

import importlib
import threading
import types
from typing import TYPE_CHECKING

from .errors import Error
from .system_forks import at_fork

# A fork waits for an import on another thread. The child would otherwise get half a module, locked for ever.
import_lock = threading.RLock()
at_fork(before=import_lock.acquire, after_in_parent=import_lock.release, after_in_child=import_lock.release)


def import_late(name: str) -> types.ModuleType:
    with import_lock:
        return importlib.import_module(name)


class _LazyModule:
    """Stands for a module. From its first use it shares that module's namespace, so later uses cost nothing more."""

    __slots__ = ("__dict__", "_name")

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):  # pytest and doctest probe every global
            raise AttributeError(attribute)
        module = import_late(self._name)
        self.__dict__ = vars(module)
        return getattr(module, attribute)


if TYPE_CHECKING:
    import argparse as argparse
    import asyncio as asyncio
    import base64 as base64
    import ctypes as ctypes
    import hashlib as hashlib
    import hmac as hmac
    import http as http
    import ipaddress as ipaddress
    import mimetypes as mimetypes
    import random as random
    import selectors as selectors
    import shlex as shlex
    import shutil as shutil
    import signal as signal
    import socket as socket
    import sqlite3 as sqlite3
    import subprocess as subprocess
    import tempfile as tempfile
    import zoneinfo as zoneinfo
    from concurrent import futures as futures

    import h11 as h11
    import jinja2 as jinja2
    import trio as trio
else:
    argparse = _LazyModule("argparse")
    asyncio = _LazyModule("asyncio")
    base64 = _LazyModule("base64")
    ctypes = _LazyModule("ctypes")
    futures = _LazyModule("concurrent.futures")
    h11 = _LazyModule("h11")
    hashlib = _LazyModule("hashlib")
    hmac = _LazyModule("hmac")
    http = _LazyModule("http")
    ipaddress = _LazyModule("ipaddress")
    jinja2 = _LazyModule("jinja2")
    mimetypes = _LazyModule("mimetypes")
    random = _LazyModule("random")
    selectors = _LazyModule("selectors")
    shlex = _LazyModule("shlex")
    shutil = _LazyModule("shutil")
    signal = _LazyModule("signal")
    socket = _LazyModule("socket")
    sqlite3 = _LazyModule("sqlite3")
    subprocess = _LazyModule("subprocess")
    tempfile = _LazyModule("tempfile")
    trio = _LazyModule("trio")
    zoneinfo = _LazyModule("zoneinfo")


def import_for_server() -> None:
    """Imports now what any request may need, since a server that has run out of descriptors can import nothing."""
    for name in ("base64", "concurrent.futures", "hashlib", "hmac", "http", "shlex"):
        import_late(name)


def import_for_feature(name: str, feature: str) -> types.ModuleType:
    """Imports a package that only one feature needs."""
    try:
        return import_late(name)
    except ImportError as error:
        package = name.replace("_", "-")
        raise Error(f"{feature} needs the package {package} ({error}). Run: pip install {package}") from None
