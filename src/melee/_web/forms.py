"""Headers, cookies and forms.

Reads the parts of a request. Malformed input raises an error that becomes a 400.
"""

from __future__ import annotations

import binascii
import contextlib
import encodings.aliases
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self
from urllib.parse import unquote_to_bytes

from .._base import MAX_FIELDS, MAX_HEAD, BadInput, T, seen_by_users

HEADER_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_BARE_PERCENT = re.compile(rb"%(?![0-9A-Fa-f]{2})")
_HEADER_OPTION = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:[^"\\]|\\"(?!\s*(?:;|$))|\\)*+)"|([^;\s]*))')


@seen_by_users
class Headers(dict[str, str]):
    """Headers, by name in any case."""

    def __getitem__(self, name: str) -> str:
        return dict.__getitem__(self, name.lower())

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, str(name).lower())

    # These two give `Any`, so that users need not check for None a header that they know to be there.
    def get(self, name: str, default: object = None) -> Any:
        return dict.get(self, name.lower(), default)

    def pop(self, name: str, /, *default: object) -> Any:
        return dict.pop(self, name.lower(), *default)

    def __setitem__(self, name: str, value: str) -> None:
        dict.__setitem__(self, name.lower(), value)

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self, name.lower())

    def __ior__(self, other: Mapping[str, str] | Iterable[tuple[str, str]]) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    # dict's own would not lower the names.
    update = MutableMapping.update
    setdefault = MutableMapping.setdefault

    @classmethod
    def received(cls, pairs: list[tuple[bytes, bytes]]) -> Self:
        headers = cls({name.decode().lower(): value.decode("latin-1") for name, value in pairs})
        if len(headers) < len(pairs):
            repeated: dict[str, list[str]] = {}
            for name, value in pairs:
                repeated.setdefault(name.decode().lower(), []).append(value.decode("latin-1"))
            headers = cls({name: ("; " if name == "cookie" else ", ").join(each) for name, each in repeated.items()})
        return headers


@seen_by_users
class MissingField(BadInput, KeyError):
    __str__ = Exception.__str__  # KeyError's would put the message in quotes


@seen_by_users
class Fields(dict[str, T]):
    """Named values from a request. A name gives its first value, and `getall` every one."""

    def __init__(self, pairs: Iterable[tuple[str, T]] = ()) -> None:
        self.pairs = list(pairs)
        for name, value in self.pairs:
            self.setdefault(name, value)

    def getall(self, name: str) -> list[T]:
        return [value for each, value in self.pairs if each == name]

    def __missing__(self, name: str) -> NoReturn:
        raise MissingField(f"The request has no field {name!r}.")


@dataclass(frozen=True)
class Upload:
    """An uploaded file. Its `filename` has no folders, but is otherwise the client's text."""

    filename: str
    content_type: str
    data: bytes = field(repr=False)


FormPart = tuple[str, str | Upload | None]  # None stands for a file input that was left empty


@seen_by_users
class Files(Fields[Upload]):
    """The files of a form. It is given all the form's parts, so that it can say why a name has no file."""

    def __init__(self, parts: Sequence[FormPart] = ()) -> None:
        super().__init__((name, value) for name, value in parts if isinstance(value, Upload))
        self._parts = dict(parts)

    def __missing__(self, name: str) -> NoReturn:
        if name not in self._parts:
            super().__missing__(name)
        if not self._parts[name]:
            raise MissingField(f"No file was chosen for {name!r}.")
        advice = 'A form sends files only with enctype="multipart/form-data".'
        raise MissingField(f"The field {name!r} holds text, and no file. {advice}")


def _decode(data: bytes, where: str, charset: str = "UTF-8") -> str:
    try:
        return data.decode(charset)
    except UnicodeDecodeError:
        raise BadInput(f"The {where} is not valid {charset}.") from None


def _decode_field(data: bytes, charset: str) -> str:
    """Decodes in a charset that the client names. Codecs with no alias are refused, since some are very slow."""
    aliases = encodings.aliases.aliases
    name = re.sub(r"[^a-z0-9]+", "_", charset.lower())
    name = {"us_ascii": "utf_8", "ascii": "utf_8", "windows_874": "cp874", "windows_31j": "cp932"}.get(name, name)
    with contextlib.suppress(LookupError):
        if name in aliases or name in aliases.values() or name in ("koi8_u", "cp874"):
            return _decode(data, "form", "UTF-8" if name == "utf_8" else name)
    raise BadInput(f"The form names the charset {charset[:40]!r}, which is unknown.")


def unescape(data: bytes, where: str) -> str:
    if b"%" not in data:
        return _decode(data, where)
    pieces = re.finditer(rb"(?s).{1,65536}[^%]{0,2}", data)  # pieces save memory, and none ends inside an escape
    return _decode(b"".join([_unquote(piece[0]) for piece in pieces]), where)


def _unquote(data: bytes) -> bytes:
    """Decodes %XX. It is rewritten as quoted-printable's =XX, whose decoder is in C and so is much faster."""
    # As the URL standard says, a % that starts no escape is plain text. A replace is quicker for a run of them.
    escaped = _BARE_PERCENT.sub(b"%25", data.replace(b"=", b"%3D").replace(b"%%", b"%25%").replace(b"%%", b"%25%"))
    return binascii.a2b_qp(escaped.replace(b"%", b"="))


def parse_urlencoded(data: bytes, where: str) -> Iterator[tuple[str, str]]:
    if data.count(b"&") >= MAX_FIELDS:
        raise BadInput(f"The {where} has more than {MAX_FIELDS:,} fields.", 413)
    for pair in filter(None, data.replace(b"+", b" ").split(b"&")):
        name, _, value = pair.partition(b"=")
        yield unescape(name, where), unescape(value, where)


def parse_cookies(header: str) -> dict[str, str]:
    """One odd cookie, which any other program on localhost may have set, spoils no other."""
    cookies: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in header.split(";")):
        value = value.strip()
        if len(value) > 1 and value[0] == value[-1] == '"':
            value = value[1:-1]
        if equals and name.strip():
            cookies.setdefault(name.strip(), unquote_to_bytes(value.encode("latin-1")).decode(errors="replace"))
    return cookies


def _header_options(value: str) -> dict[str, str]:
    options = {name.lower(): quoted or bare for name, quoted, bare in _HEADER_OPTION.findall(value)}
    for escape, char in {'\\"': '"', "%22": '"', "%0D": "\r", "%0A": "\n"}.items():  # as curl and browsers write them
        options = {name: text.replace(escape, char) for name, text in options.items()}
    return options


def parse_multipart(body: bytes, content_type: str) -> Iterator[FormPart]:
    """The fields and files of a form, as RFC 7578 has them."""
    parts = list(_split_multipart(body, content_type))
    fields = []
    for headers, data in parts:
        options = _header_options(headers.get("content-disposition", ""))
        if "name" not in options:
            raise BadInput("A part of the multipart form has no name in its headers.")
        fields.append((options, headers.get("content-type"), _undo_transfer_encoding(headers, data)))
    default = next((data.decode("latin-1") for options, _, data in fields if options["name"] == "_charset_"), "")
    for options, kind, data in fields:
        if "filename" not in options:
            charset = _header_options(kind or "").get("charset") or default[:100] or "utf-8"
            yield options["name"], _decode_field(data, charset)
        elif options["filename"] or data:
            filename = CONTROL_CHARACTER.sub("", re.split(r"[/\\]", options["filename"])[-1])
            filename = filename if filename.strip(".") else "upload"
            yield options["name"], Upload(filename, kind or "application/octet-stream", data)
        else:
            yield options["name"], None


def _undo_transfer_encoding(headers: dict[str, str], data: bytes) -> bytes:
    encoding = headers.get("content-transfer-encoding", "").lower()
    try:
        if encoding == "base64":
            return binascii.a2b_base64(b"".join(data.split()), strict_mode=True)
    except binascii.Error:
        raise BadInput("A part of the multipart form is not valid base64.") from None
    return binascii.a2b_qp(data) if encoding == "quoted-printable" else data


def _split_multipart(body: bytes, content_type: str) -> Iterator[tuple[dict[str, str], bytes]]:
    boundary = _header_options(content_type).get("boundary")
    if not boundary:
        raise BadInput("The multipart form names no boundary in its Content-Type.")
    # A boundary counts only as a whole line, so that it may begin a longer line in a file.
    line = re.escape(b"--" + boundary.encode("latin-1")) + rb"(?:(--)[ \t]*+(?:\r?\n|\Z)|[ \t]*+\r\n)"
    delimiter = re.compile(rb"\r\n" + line)
    mark = re.match(line, body) or delimiter.search(body)  # its group 1 is the "--" of the closing boundary
    if not mark or (mark[1] and body.strip() != mark[0].strip()):
        raise BadInput("The multipart form is truncated, or no part starts with the boundary in its Content-Type.")
    budget = 256 * MAX_FIELDS  # bytes, for the headers of all the parts
    for _ in range(MAX_FIELDS + 1):
        if mark[1]:
            return
        start = mark.end()
        mark = delimiter.search(body, start)
        if not mark:
            raise BadInput("The multipart form is truncated: its closing boundary is missing.")
        head_end = body.find(b"\r\n\r\n", start - 2, min(start + MAX_HEAD, mark.start() + 2))
        if head_end < 0:
            raise BadInput("A part of the multipart form has no name in its headers.")
        budget -= max(0, head_end - start)
        if budget < 0:
            raise BadInput("The headers of the multipart form's parts are too large.", 413)
        lines = _decode(body[start : max(start, head_end)], "form").split("\r\n")
        headers = {name.strip().lower(): value.strip() for name, _, value in (each.partition(":") for each in lines)}
        yield headers, body[head_end + 4 : mark.start()]
    raise BadInput(f"The multipart form has more than {MAX_FIELDS:,} fields.", 413)
