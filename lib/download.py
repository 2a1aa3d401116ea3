"""Fetches an address that a visitor typed: only over HTTP, within a time and a size, and failing in plain words."""

import socket
import ssl
import string
import threading
import time
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection, InvalidURL
from urllib.parse import SplitResult, quote, unquote_to_bytes, urljoin, urlsplit

from melee import Reject

SCHEMES = ("http", "https", "webcal", "webcals")
SECONDS = 10
MAX_BYTES = 5_000_000


def download(url: str) -> bytes:
    deadline = time.monotonic() + SECONDS
    try:
        # A webcal address may stand for https or for http, but http would show its login to anyone on the way.
        if url.lower().startswith("webcal:") and "@" not in urlsplit(url).netloc:
            try:
                return get(url, deadline)
            except ssl.SSLCertVerificationError:
                raise
            except (ConnectionError, ssl.SSLError):
                url = "http" + url[len("webcal") :]
        return get(url, deadline)
    except TimeoutError:
        raise Reject(f"The server took too long: over {SECONDS} seconds.") from None
    except ssl.SSLError:
        raise Reject("No secure connection to the server could be made.") from None
    except (ValueError, InvalidURL):
        raise Reject("This is not a valid address.") from None
    except (OSError, HTTPException):
        raise Reject("The server cannot be reached, or broke off its answer.") from None


def get(url: str, deadline: float, redirects: int = 5) -> bytes:
    address = urlsplit(url)
    if address.scheme not in SCHEMES or not address.hostname or redirects < 0:
        raise Reject("This address leads to no web page.")
    kind = HTTPConnection if address.scheme == "http" else HTTPSConnection
    connection = kind(address.hostname, address.port or kind.default_port, timeout=seconds_until(deadline))
    with closing(connection):
        connection.connect()
        # The timeout starts anew with each byte, so only this stops a server that trickles.
        watchdog = threading.Timer(seconds_until(deadline), hang_up, [connection.sock])
        watchdog.daemon = True
        watchdog.start()
        try:
            target = (address.path or "/") + (f"?{address.query}" if address.query else "")
            connection.request("GET", quote(target, safe=string.punctuation), headers=headers_for(address))
            with connection.getresponse() as response:
                body = response.read(MAX_BYTES + 1)
        finally:
            watchdog.cancel()
            seconds_until(deadline)  # if the watchdog hung up, that is the error
    if 300 <= response.status < 400 and (location := response.getheader("Location")):
        return get(redirected(address, location), deadline, redirects - 1)
    if response.status != 200:
        cause = {401: "This feed is private", 403: "This feed is private", 404: "There is no feed at this address"}
        raise Reject(f"{cause.get(response.status, 'The server could not give the feed')} ({response.status}).")
    if len(body) > MAX_BYTES:
        raise Reject(f"The feed is larger than {MAX_BYTES:,} bytes.")
    return body


def headers_for(address: SplitResult) -> dict[str, str]:
    headers = {"User-Agent": "melee-example"}
    if address.username or address.password:  # as in https://name:password@example.com/
        login = unquote_to_bytes(f"{address.username}:{address.password or ''}")
        headers["Authorization"] = f"Basic {b64encode(login).decode()}"
    return headers


def redirected(address: SplitResult, location: str) -> str:
    """Where a redirect leads. A login goes along only to the same host and port, and never from https to http."""
    target = urlsplit(urljoin(address.geturl(), quote(location, string.punctuation, "latin-1")))
    is_same_server = (target.hostname, target.port) == (address.hostname, address.port)
    if is_same_server and target.scheme in (address.scheme, "https") and not target.username:
        target = target._replace(netloc=address.netloc)
    return target.geturl()


def seconds_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # it may have just closed
        connection.shutdown(socket.SHUT_RDWR)
