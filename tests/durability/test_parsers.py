"""melee's own parsers, against werkzeug, the standard library and plain models, and under a seeded fuzzer."""

import contextlib
import functools
import io
import random
import re
import socket
import sqlite3
import string
import unicodedata
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

import pytest
from faults_app import connect
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import LONG
from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.formparser import MultiPartParser
from werkzeug.http import parse_cookie
from werkzeug.test import encode_multipart

from melee import App, BuildError, Durable, RemoteError, Response

EFFORT = 100 if LONG else 1
seeded = settings(
    max_examples=50 * EFFORT, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def mutants(sample, words, count):
    """Damaged copies of some bytes: with a few spans dropped, doubled, or replaced by noise or telling words."""
    chance = random.Random(sample)
    for _ in range(count * EFFORT):
        data = bytearray(sample)
        for _ in range(chance.choice([1, 1, 2, 4])):
            start = chance.randrange(len(data) + 1)
            span = slice(start, start + chance.choice([0, 0, 1, 1, 2, 8]))
            data[span] = chance.choice([b"", data[span] * 2, chance.randbytes(1), *chance.choices(words, k=3)])
        yield bytes(data)


class Named(Durable):
    def claim(self):
        return [self.id, self.storage.put("claims", self.storage.get("claims", 0) + 1)]


app = App(classes=[Named])


@app.post("/echo")
def echo(request):
    return {
        "cookies": request.cookies,
        "form": [[name, request.form.getall(name)] for name in request.form],
        "files": [[name, [[f.filename, f.data.hex()] for f in request.files.getall(name)]] for name in request.files],
    }


@app.post("/cookie")
def set_cookie(request):
    response = Response()
    response.set_cookie("name", request.json()[0])
    return response


@pytest.fixture
def box():
    with app.sandbox() as box:
        yield box


def lists(pairs):
    return [list(pair) for pair in MultiDict(pairs).lists()]


# Cookies

cookie_names = st.text(string.ascii_letters + string.digits + "!#$%&'*+-.^_`|~", min_size=1, max_size=4)
cookie_values = st.text([chr(code) for code in range(0x21, 0x7F) if chr(code) not in '",;\\'], max_size=12)
cookie_pairs = st.builds(str.format, st.sampled_from(["{}={}", '{}="{}"']), cookie_names, cookie_values)


def cookies_from(box, header):
    return box.client.post("/echo", headers={"Cookie": header}).json()["cookies"]


@seeded
@given(pairs=st.lists(cookie_pairs, min_size=1), separator=st.sampled_from(["; ", ";", " ;  "]))
def test_cookies_are_read_as_werkzeug_reads_them_and_then_unescaped(box, pairs, separator):
    header = separator.join(pairs)
    assert cookies_from(box, header) == {name: unquote(value) for name, value in parse_cookie(header).items()}


@seeded
@given(value=st.text())
def test_any_text_comes_back_from_a_cookie_that_werkzeug_can_read_too(box, value):
    sent = box.client.post("/cookie", json=[value]).headers["set-cookie"].partition(";")[0]
    assert unquote(parse_cookie(sent)["name"]) == cookies_from(box, sent)["name"] == value


def test_no_damage_to_one_cookie_spoils_its_neighbours(box):
    for odd in mutants(b'odd="a b%20c"', [b'"', b"\\", b"=", b";", b",", b"%", b"%ff", b" ", b"\xc3\xa9"], 300):
        text = re.sub(r"[\x00-\x1f\x7f]", "", odd.decode("latin-1"))
        cookies = cookies_from(box, f"before=1; {text}; after=2")
        assert (cookies["before"], cookies["after"]) == ("1", "2"), odd


# Forms

URLENCODED = {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=edge"}
NEAR_BOUNDARIES = [
    b"\r\n",
    b"\r",
    b"\n",
    b"--",
    b"-",
    b"--edg",
    b"\r\n--edgeX",
    b"\r\n--edge-",
    b"x--edge",
    b"\r\n\r\n",
]
file_data = st.lists(st.sampled_from(NEAR_BOUNDARIES) | st.binary(max_size=3), max_size=8).map(b"".join)
labels = st.text("aB9 é🙂;=:'*-", min_size=1, max_size=6)


@seeded
@given(pairs=st.lists(st.tuples(st.text(max_size=3), st.text())))
def test_any_fields_come_back_from_a_urlencoded_form(box, pairs):
    assert box.client.post("/echo", data=urlencode(pairs), headers=URLENCODED).json()["form"] == lists(pairs)


def test_a_damaged_urlencoded_form_is_read_as_parse_qsl_reads_it_or_is_refused_with_cause(box):
    words, statuses = [b"%", b"%0", b"%3D", b"%0A", b"=", b"&", b"+", b"_", b" ", b"\r\n", b"=\n", b"%C3"], set()
    for body in mutants(b"a=1+2&caf%C3%A9=%26%3d&a=&flag", words, 500):
        reply = box.client.post("/echo", data=body, headers=URLENCODED)
        try:
            pairs = parse_qsl(body.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
            pairs = [[each.encode("latin-1").decode() for each in pair] for pair in pairs]
        except UnicodeDecodeError:
            pairs = None
        if pairs is None:
            assert reply.status == 400, body
        else:
            assert reply.json()["form"] == lists(pairs), body
        statuses.add(reply.status)
    assert statuses == {200, 400}


@seeded
@given(
    fields=st.lists(st.tuples(labels, st.text()), max_size=3),
    files=st.lists(st.tuples(labels, labels, file_data.filter(lambda data: b"--edge--" not in data)), max_size=3),
)
def test_any_fields_and_files_come_back_from_a_form_that_werkzeug_wrote(box, fields, files):
    uploads = [(name, FileStorage(io.BytesIO(data), filename)) for name, filename, data in files]
    _, body = encode_multipart(MultiDict(fields + uploads), "edge")
    got = box.client.post("/echo", data=body, headers=MULTIPART).json()
    assert dict(got["form"]) == dict(lists(fields))
    assert dict(got["files"]) == dict(lists([(name, [filename, data.hex()]) for name, filename, data in files]))


FORM = (
    b'--edge\r\nContent-Disposition: form-data; name="title"\r\n\r\nA title\r\n'
    b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\nContent-Type: text/plain\r\n\r\n'
    b"one\r\ntwo\r\n--edge--"
)


def test_a_multipart_form_cut_short_anywhere_is_refused(box):
    assert box.client.post("/echo", data=FORM, headers=MULTIPART).status == 200
    for size in range(1, len(FORM)):
        assert box.client.post("/echo", data=FORM[:size], headers=MULTIPART).status == 400, size


def test_a_damaged_multipart_form_is_refused_or_holds_the_bytes_that_werkzeug_finds(box):
    words, agreed = [*NEAR_BOUNDARIES, b'"', b";", b"\\", b"/", b"..", b" ", b"=", b":", b"name=", b"\r\n--edge\r\n"], 0
    for body in mutants(FORM, words, 600):
        reply = box.client.post("/echo", data=body, headers=MULTIPART)
        assert reply.status in (200, 400), body
        # werkzeug also takes a lone CR or LF for a line's end, and a boundary with other text on its line.
        if reply.status == 400 or re.search(rb"\r(?!\n)|(?<!\r)\n|[^\n]--edge|--edge(?!\r\n|--\Z)", body, re.DOTALL):
            continue
        ours = [bytes.fromhex(data).decode(errors="replace") for _, each in reply.json()["files"] for _, data in each]
        ours += [value for _, each in reply.json()["form"] for value in each]
        assert not any(re.search(r"[/\\\0]|^\.+$", name) for _, each in reply.json()["files"] for name, _ in each), body
        with contextlib.suppress(ValueError):
            form, files = MultiPartParser().parse(io.BytesIO(body), b"edge", len(body))
            theirs = [file.read().decode(errors="replace") for _, file in files.items(multi=True)]
            theirs += [value for _, value in form.items(multi=True)]
            assert sorted(ours) == sorted(theirs), body
            agreed += 1
    assert agreed > 50


# Route patterns

texts = st.sampled_from(["a", "b", "a.b", "é", "a b"])
shapes = st.tuples(st.lists(texts | st.just(":"), max_size=3), st.sampled_from(["a", "", ":", "*"]))
routes = st.tuples(st.sampled_from(["get", "post"]), shapes.map(lambda shape: (*shape[0], shape[1])))
paths = st.lists(texts | st.sampled_from(["", "a/b", ":", "*", "%41"]), min_size=1, max_size=4)


def describe(shape, request):
    return [shape, request.params]


def fit(shape, segments):
    """The parameters that a pattern takes from a path, or None. Segments are joined by NUL, as they may hold a /."""
    wild = {":": "(?P<p{}>[^\0]+)", "*": "(?P<p{}>.*)"}
    pattern = "\0".join(wild.get(part, re.escape(part)).format(at) for at, part in enumerate(shape))
    match = re.fullmatch(pattern, "\0".join(segments))
    return match and {name: value.replace("\0", "/") for name, value in match.groupdict().items()}


@seeded
@given(st.lists(routes, min_size=1, max_size=12, unique=True), st.lists(paths, max_size=5), texts)
def test_the_most_specific_pattern_that_fits_answers_whatever_their_order(declared, asked, filler):
    app = App(classes=[])
    for verb, shape in declared:
        pattern = "/" + "/".join(f"{part}p{at}" if part in (":", "*") else part for at, part in enumerate(shape))
        getattr(app, verb)(pattern)(functools.partial(describe, shape))
    near = [[filler if part in (":", "*") else part for part in shape] for _, shape in declared]
    with app.sandbox() as box:
        for segments in asked + near:
            reply = box.client.get("/" + "/".join(quote(segment, safe="") for segment in segments))
            fitting = [(verb, shape) for verb, shape in declared if fit(shape, segments) is not None]
            if gets := [shape for verb, shape in fitting if verb == "get"]:
                best = min(gets, key=lambda shape: [{":": 1, "*": 2}.get(part, 0) for part in shape])
                assert reply.json() == [list(best), fit(best, segments)]
            else:
                assert reply.status == (405 if fitting else 404)


def test_a_damaged_pattern_is_a_build_fault_or_a_route_that_answers():
    outcomes = set()
    for damaged in mutants(b"/a/:id/b/*rest", [b"/", b":", b"*", b"?", b"%", b"#", b".", b":id", b"\xc3\xa9"], 100):
        app, pattern = App(classes=[]), damaged.decode(errors="replace")
        app.get(pattern)(lambda request: "found")
        try:
            with app.sandbox() as box:
                outcomes.add(box.client.get(quote(re.sub(r"/[:*][^/]*", "/x", pattern))).text)
        except BuildError as error:
            assert "test_parsers.py:" in str(error), pattern
            outcomes.add("fault")
    assert outcomes == {"found", "fault"}


# Ids

ID_PARTS = ["a", "A", "é", "e\u0301", "ß", "ss", "K", "\u212a", ".", "..", "/", "\\", "%2F", "\0", "\n", " ", "-", "~"]
ID_PARTS += ["con", "CON", "nul", "com1", ".sqlite", "-wal", ".new", "x" * 63, "🙂" * 60]
ids = st.lists(st.sampled_from(ID_PARTS) | st.characters(codec="utf-8"), min_size=1, max_size=4).map("".join)


@seeded
@given(st.sets(ids, min_size=1, max_size=4))
@example({"a", "a\n", "A", "a.sqlite", "a.sqlite-wal", "a\0b", "a\0c"})
@pytest.mark.slow
def test_each_id_has_a_file_of_its_own_on_any_disk_and_is_found_again_after_a_restart(chosen):
    chosen = chosen | {id.swapcase() for id in chosen}
    with app.sandbox() as box:
        assert all(Named.get(id).claim() == [id, 1] for id in chosen)
        files = [Path(row["path"]) for row in box.operator.objects()]
        assert {file.parent for file in files if file.is_file()} == {box.data / "objects/Named"}
        assert len({unicodedata.normalize("NFKD", file.name).casefold() for file in files}) == len(chosen)
        for file in files:
            assert re.fullmatch(r'[^\x00-\x1f<>:"/\\|?*.-][^\x00-\x1f<>:"/\\|?*]*', file.name)
            assert len(f"{file.name}-journal".encode()) <= 255
            assert not re.match(r"(con|prn|aux|nul|com\d|lpt\d)\.", file.name, re.IGNORECASE)
        box.restart()
        assert {row.id for row in Named.list()} == chosen
        assert all(Named.get(id).claim() == [id, 2] for id in chosen)


@seeded
@given(st.lists(st.text("a/%2F é", min_size=1), min_size=1, max_size=4))
def test_a_composite_id_gives_its_parts_back(parts):
    assert [unquote(part) for part in Named.get(tuple(parts)).id.split("/")] == parts


# Migrations' fingerprints

TOKENS = """
CREATE TABLE "a  b" ( x , [y--z] , `/*w*/` DEFAULT 1.5 ) ;
INSERT INTO "a  b" VALUES ( 'it''s  -- kept' , '/* ; */' , x'0a' ) , ( - 1 , 2 >= 1 , 'a' || 'b' ) ;
CREATE TRIGGER t AFTER INSERT ON "a  b" BEGIN SELECT 1 ; END ;
INSERT INTO "a  b" ( x ) SELECT x'0b' FROM "a  b" ;
"""
TOKENS = re.findall(r"""x?(?:'[^']*')+|"[^"]*"|\S+""", TOKENS)
gaps = st.sampled_from([" ", "\t", "\n", "\r\n", "  \n\n", ' -- it\'s; "a" /* note\n', " /* ';\n-- */", " /**/ "])


@contextlib.contextmanager
def applied(root):
    """Applies the migration, and gives a function that says whether another text is taken to be the same file."""
    path = root / "db/objects/named/001_first.sql"
    path.parent.mkdir(parents=True)
    path.write_text(" ".join(TOKENS))

    def accepts(data):
        path.write_bytes(data)
        try:
            box.restart(App(classes=[Named], root=root))
            return bool(Named.get("one").claim())
        except (BuildError, RemoteError) as error:
            assert "001_first.sql" in str(error)
            return False

    with App(classes=[Named], root=root).sandbox() as box:
        Named.get("one").claim()
        yield accepts


def effect(data):
    """The columns and rows that a script leaves, by the standard library's SQLite."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(data.decode())
        tables = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        cursors = {name: db.execute(f'SELECT * FROM "{name}"') for name in tables}
        return {name: (cursor.description, cursor.fetchall()) for name, cursor in cursors.items()}


def test_comments_spacing_and_line_ends_never_change_a_migration(tmp_path):
    with applied(tmp_path) as accepts:

        @seeded
        @given(st.lists(gaps, min_size=len(TOKENS), max_size=len(TOKENS)))
        def respace(spacing):
            data = "".join(gap + token for gap, token in zip(spacing, TOKENS, strict=True)).encode()
            assert effect(data) == effect(" ".join(TOKENS).encode())
            assert accepts(data)

        respace()


def test_an_edit_that_changes_what_a_migration_does_is_always_noticed(tmp_path):
    sample, verdicts = " ".join(TOKENS).encode(), set()
    spaced = [sample[:at] + b" " + sample[at:] for at in range(len(sample)) if b" " not in sample[at - 1 : at + 1]]
    words = [b" ", b"\n", b"--", b"/*", b"*/", b"'", b'"', b";", b"-", b"1", "\u00a0".encode()]
    with applied(tmp_path) as accepts:
        for data in [*spaced, *mutants(sample, words, 200)]:
            with contextlib.suppress(sqlite3.Error, ValueError):
                same, accepted = effect(data) == effect(sample), accepts(data)
                assert same or not accepted or not effect(data), data  # a file with no SQL counts as absent
                verdicts.add(accepted)
    assert verdicts == {True, False}


# Whole requests

SERVED = """
import melee

app = melee.App()

@app.post("/echo/:name/*rest")
def echo(request):
    parsed = request.json() if request.headers.get("content-type") == "application/json" else len(request.files)
    return [request.params, request.cookies, request.session, parsed]
"""
START = b"POST /echo/a%20b/c?d=e HTTP/1.1\r\nHost: localhost:80\r\nOrigin: http://localhost:80\r\nCookie: a=b\r\n"
REQUESTS = [
    START + b"Content-Type: multipart/form-data; boundary=edge\r\nContent-Length: %d\r\n\r\n%s" % (len(FORM), FORM),
    START + b'Content-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n{"a":[1]}\r\n0\r\n\r\n',
    b'GET http://localhost/a.txt HTTP/1.1\r\nHost: [::1]\r\nRange: bytes=1-2\r\nIf-None-Match: "a"\r\n\r\n',
    b"GET /a.txt HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer a\r\nExpect: 100-continue\r\n\r\n",
]


def test_no_damage_to_a_request_gets_a_500_or_a_traceback_from_a_real_server(project):
    project.write("app.py", SERVED)
    project.write("public/a.txt", "text")
    server, seen = project.start("dev"), set()
    words = [b"\r\n", b"\n", b"\0", b" ", b":", b"%", b"%00", b"%ff", b"\xff", b"/", b"..", b"-", b",", b"9" * 30]
    for request in (each for sample in REQUESTS for each in (sample, *mutants(sample, [*words, b"x" * 300], 200))):
        with connect(server, request) as client, client.makefile("rb") as stream:
            client.shutdown(socket.SHUT_WR)
            statuses = set(map(int, re.findall(rb"HTTP/1\.1 (\d+) [\w -]+\r\nDate", stream.read())))
        assert all(status < 500 or status == 501 for status in statuses), (request, server.output[-2000:])
        seen |= statuses
    assert {200, 206, 400, 403, 404} <= seen
    assert server.stop() == 0
    assert "Traceback" not in server.output
