"""What a handler finds in a request, and what becomes of a malformed one."""

import logging
from urllib.parse import urlencode

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from melee import App, Durable


class Inbox(Durable):
    def keep(self, value):
        return self.storage.put("value", value)


app = App(classes=[Inbox], max_body=200_000)
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=cut"}
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@app.post("/fields/:a")
def fields(request):
    return {
        "params": request.params,
        "query": {name: request.query.getall(name) for name in request.query},
        "form": {name: request.form.getall(name) for name in request.form},
        "files": {
            name: [[file.filename, file.content_type, file.data.hex()] for file in request.files.getall(name)]
            for name in request.files
        },
    }


@app.post("/facts/:a")
def facts(request):
    request.log.info("looked", size=len(request.body))
    return [request.method, request.path, request.headers["x-COLOUR"], request.body.hex()]


app.post("/json")(lambda request: [Inbox.get("a").keep(request.json())])
app.post("/needs")(lambda request: request.form["title"])
app.get("/cookies")(lambda request: request.cookies)


@pytest.fixture(scope="module")
def client():
    with app.sandbox() as box:
        yield box.client


def multipart(*parts):
    """Each part is the rest of its Content-Disposition, and its data."""
    heads = [(f"--cut\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode(), data) for head, data in parts]
    return b"".join(head + data + b"\r\n" for head, data in heads) + b"--cut--\r\n"


def upload(client, body):
    return client.post("/fields/x", data=body, headers=MULTIPART)


def test_a_request_has_its_method_path_headers_body_and_log(client, caplog):
    caplog.set_level(logging.INFO)
    reply = client.post("/facts/a%20b?q=1", data=b"\x00\xff", headers={"X-Colour": "red"})
    assert reply.json() == ["POST", "/facts/a b", "red", "00ff"]
    assert "POST /facts/a b" in caplog.text and "looked size=2" in caplog.text


def test_params_are_the_path_then_the_query_then_the_form_and_the_first_wins(client):
    seen = client.post("/fields/path?a=query&b=query&b=again", data={"a": "form", "b": "form", "c": ["1", "2"]}).json()
    assert seen["params"] == {"a": "path", "b": "query", "c": "1"}
    assert seen["query"] == {"a": ["query"], "b": ["query", "again"]}
    assert seen["form"] == {"a": ["form"], "b": ["form"], "c": ["1", "2"]}


def test_a_json_body_is_not_in_the_params(client):
    assert client.post("/fields/x", json={"b": "json"}).json()["params"] == {"a": "x"}


def test_a_query_may_have_blanks_bare_names_and_equals_signs(client):
    seen = client.post("/fields/x?blank=&bare&&sum=1%2B1=2&words=a+b").json()["query"]
    assert seen == {"blank": [""], "bare": [""], "sum": ["1+1=2"], "words": ["a b"]}


@quick
@given(st.dictionaries(st.text(), st.text(), max_size=4))
@example({"a_b": "end \r\n=\n=41_ \t"})
def test_any_text_comes_through_a_query_and_a_form(client, sent):
    seen = client.post(f"/fields/x?{urlencode(sent)}", data=sent).json()
    assert seen["query"] == seen["form"] == {name: [value] for name, value in sent.items()}


def test_a_form_may_name_its_charset_and_leave_text_unescaped(client):
    headers = {"Content-Type": "Application/X-WWW-Form-Urlencoded; charset=UTF-8"}
    assert client.post("/fields/x", data="b=é%21 \n", headers=headers).json()["form"] == {"b": ["é! \n"]}


def test_a_missing_field_is_a_400_that_names_it(client):
    reply = client.post("/needs", data={"other": "1"})
    assert reply.status == 400 and "'title'" in reply.text


def test_a_multipart_form_has_fields_and_files(client):
    body = multipart(
        ('name="title"', "Été\r\nhiver".encode()),
        ('name="blank"', b""),
        ('name="photo"; filename="été.png"\r\nContent-Type: image/png', b"\x89PNG"),
        ('name="photo"; filename="empty.txt"', b""),
        ('name="left-empty"; filename=""\r\nContent-Type: application/octet-stream', b""),
    )
    seen = upload(client, body).json()
    assert seen["params"] == {"a": "x", "title": "Été\r\nhiver", "blank": ""}
    assert seen["files"] == {
        "photo": [["été.png", "image/png", b"\x89PNG".hex()], ["empty.txt", "application/octet-stream", ""]]
    }


@quick
@given(st.lists(st.sampled_from([b"\r\n", b"\r", b"\n", b"--", b"--cutlery", b"-cu", b"\x00", b"\xff", b" "])))
def test_an_upload_keeps_its_bytes_even_those_that_resemble_the_boundary(client, pieces):
    data = b"".join(pieces)
    seen = upload(client, multipart(('name="f"; filename="f"', data), ('name="after"', b"1"))).json()
    assert (seen["files"]["f"][0][2], seen["form"]) == (data.hex(), {"after": ["1"]})


@pytest.mark.parametrize(
    ("sent", "filename"),
    [
        ('"../../notes.txt"', "notes.txt"),
        ('"C:\\Users\\me\\notes.txt"', "notes.txt"),
        ('"a; name=b.txt"', "a; name=b.txt"),
        ('"say %22hi%22.txt"', 'say "hi".txt'),
        ('"say \\"hi\\".txt"', 'say "hi".txt'),
        ("bare.txt", "bare.txt"),
        ('".."', "upload"),
    ],
)
def test_an_uploads_name_has_no_folders(client, sent, filename):
    assert upload(client, multipart((f'name="f"; filename={sent}', b"1"))).json()["files"]["f"][0][0] == filename


def test_a_multipart_form_may_quote_its_boundary_and_have_a_preamble(client):
    headers = {"Content-Type": 'multipart/form-data; charset=utf-8; boundary="cut"'}
    body = b"A preamble.\r\n" + multipart(("name=b", b"1")).rstrip()
    assert client.post("/fields/x", data=body, headers=headers).json()["form"] == {"b": ["1"]}


def test_an_upload_that_is_cut_short_anywhere_is_a_400(client):
    body = multipart(('name="a"', b"1"), ('name="f"; filename="f"', b"data"))
    for size in range(len(body.rstrip())):
        reply = upload(client, body[:size])
        assert (size, reply.status) == (size, 400)
        assert "truncated" in reply.text


@pytest.mark.parametrize(
    ("path", "body", "headers", "cause"),
    [
        ("/fields/%ff", b"", {}, "path is not valid UTF-8"),
        ("/fields/x?q=100%%E9", b"", {}, "query is not valid UTF-8"),
        ("/fields/x?q=%E9", b"", {}, "query is not valid UTF-8"),
        ("/fields/x", b"q=%E9%4", FORM, "form is not valid UTF-8"),
        ("/fields/x", b"q=\xe9", FORM, "form is not valid UTF-8"),
        ("/fields/x", b"x", {"Content-Type": "multipart/form-data"}, "no boundary"),
        ("/fields/x", multipart(("filename=f", b"1")), MULTIPART, "no name"),
        ("/fields/x", multipart(("name=a", b"\xe9")), MULTIPART, "not valid UTF-8"),
        ("/json", b"", {}, "not valid JSON"),
        ("/json", b'{"a": 1,\n}', {}, "line"),
        ("/json", b"{'a': 1}", {}, "not valid JSON"),
        ("/json", b'"\xe9"', {}, "not valid JSON"),
        ("/json", b"NaN", {}, "not valid JSON"),
        ("/json", b"[1e999]", {}, "not valid JSON"),
        pytest.param("/json", b"9" * 5000, {}, "not valid JSON", id="a huge number"),
        pytest.param("/json", b"[" * 50_000 + b"]" * 50_000, {}, "nested", id="deep nesting"),
    ],
)
def test_malformed_input_is_a_400_that_names_the_cause(client, path, body, headers, cause):
    reply = client.post(path, data=body, headers=headers)
    assert reply.status == 400
    assert cause in reply.text


@pytest.mark.parametrize("body", ['"\\ud83d"', '{"\\ud83d": ["\\u0000"]}', "1" + "0" * 30, "[" * 200 + "]" * 200])
def test_odd_json_that_is_handed_to_an_object_is_never_a_500(client, body):
    assert client.post("/json", data=body).status in (200, 400)


@quick
@given(st.integers(0, 130), st.integers(0, 20), st.binary(max_size=4))
def test_a_damaged_multipart_form_is_never_a_500(client, at, size, noise):
    body = multipart(('name="a"', b"1"), ('name="f"; filename="f"', b"data"))
    assert upload(client, body[:at] + noise + body[at + size :]).status in (200, 400)


@pytest.mark.parametrize(("body", "cause"), [(b"a" * 200_001, "max_body"), (b"a&" * 20_000, "fields")], ids=len)
def test_a_body_past_a_limit_is_a_413_that_names_the_limit(client, body, cause):
    reply = client.post("/fields/x", data=body, headers=FORM)
    assert reply.status == 413 and cause in reply.text


def test_one_odd_cookie_spoils_no_other(client):
    header = 'a=1; junk; prefs={"x": [1, 2]}; =; quoted="two words"; bad=%zz%ff; raw=é; b=x=y; a=2'
    cookies = client.get("/cookies", headers={"Cookie": header}).json()
    assert [cookies[name] for name in ("a", "quoted", "raw", "b")] == ["1", "two words", "é", "x=y"]


@pytest.mark.parametrize(
    ("sent", "text"),
    [("100%", "100%"), ("%zz", "%zz"), ("%4", "%4"), ("%%41%", "%A%"), ("5%=%C3%A9", "5%=é"), ("%2541%", "%41%")],
)
def test_a_percent_sign_that_begins_no_escape_is_text(client, sent, text):
    seen = client.post(f"/fields/{sent}?q={sent}", data=f"f={sent}", headers=FORM).json()
    assert seen["params"] == {"a": text, "q": text, "f": text}


LATIN = "name=b\r\nContent-Type: text/plain; charset=ISO-8859-1"


@pytest.mark.parametrize(
    "parts",
    [
        pytest.param([(LATIN, b"caf\xe9")], id="its own charset"),
        pytest.param([('name=b\r\ncontent-type: text/plain;CHARSET="utf-16"', "café".encode("utf-16"))], id="quoted"),
        pytest.param([("name=_charset_", b"windows-1252"), ("name=b", b"caf\xe9")], id="the form's"),
        pytest.param([("name=b", b"caf\xe9"), ("name=_charset_", b"windows-1252")], id="the form's, given last"),
        pytest.param([("name=_charset_", b"utf-8"), (LATIN, b"caf\xe9")], id="its own before the form's"),
        pytest.param([("name=_charset_", b""), ("name=b", "café".encode())], id="the form's left blank"),
        pytest.param([("name=b\r\nContent-Transfer-Encoding: 8bit", "café".encode())], id="8bit"),
        pytest.param([("name=b\r\nContent-Transfer-Encoding: BASE64", b"Y2Fm\r\nw6k=")], id="base64"),
        pytest.param([(f"{LATIN}\r\nContent-Transfer-Encoding: quoted-printable", b"ca=\r\nf=E9")], id="printable"),
    ],
)
def test_a_multipart_field_is_read_in_its_charset_and_transfer_encoding(client, parts):
    reply = upload(client, multipart(*parts))
    assert reply.status == 200, reply.text
    assert reply.json()["form"]["b"] == ["café"]


def test_an_upload_loses_its_transfer_encoding_but_keeps_its_bytes_whatever_its_charset(client):
    head = "name=f; filename=f\r\nContent-Type: text/plain; charset=nonesuch\r\nContent-Transfer-Encoding: base64"
    assert upload(client, multipart((head, b"6QD/"))).json()["files"]["f"][0][2] == "e900ff"


@pytest.mark.parametrize("charset", ["nonesuch", "hex", "zlib", "rot13", "undefined", "unicode_escape", "punycode"])
def test_a_name_that_is_no_charset_is_a_400(client, charset):
    own = multipart((f"name=b\r\nContent-Type: text/plain; charset={charset}", b"61"))
    for body in (own, multipart(("name=_charset_", charset.encode()), ("name=b", b"61"))):
        reply = upload(client, body)
        assert reply.status == 400 and charset in reply.text


@pytest.mark.parametrize(
    "parts",
    [
        [("name=b\r\nContent-Type: text/plain; charset=ascii", b"\xe9")],
        [("name=b\r\nContent-Transfer-Encoding: base64", b"Y")],
        [("name=_charset_", b"a\0b"), ("name=b", b"1")],
        [("name=_charset_", b"\xff"), ("name=b", b"1")],
    ],
)
def test_a_field_that_is_not_what_it_is_said_to_be_is_a_400(client, parts):
    assert upload(client, multipart(*parts)).status == 400


ONE_FIELD = multipart(("name=b", b"1"))


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(ONE_FIELD.replace(b"--cut", b"--other"), id="throughout"),
        pytest.param(ONE_FIELD.replace(b"--cut", b"----cut"), id="with more dashes before it"),
        pytest.param(ONE_FIELD.replace(b"--cut", b"--cut--"), id="with dashes after it"),
        pytest.param(ONE_FIELD.replace(b"--cut", b"--other", 1), id="at the opening"),
        pytest.param(ONE_FIELD.replace(b"--cut", b"cut", 1), id="with no dashes at the opening"),
    ],
)
def test_a_multipart_form_with_the_wrong_boundary_is_a_400(client, body):
    reply = upload(client, body)
    assert reply.status == 400 and "boundary" in reply.text


def test_a_multipart_form_with_no_fields_is_empty(client):
    assert upload(client, multipart()).json()["form"] == {}  # as a browser sends an empty FormData
