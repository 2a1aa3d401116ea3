"""The files in public/."""

import os
import random

import pytest

from melee import App, halt


@pytest.fixture
def melee_app(project):
    project.write("public/digits.txt", "0123456789")
    app = App(classes=[], root=project.root)
    app.before(lambda request: halt(401) if request.path.startswith("/members/") else None)
    app.get("/u/:name")(lambda request: "the route")
    app.get("/fixed.txt")(lambda request: "the route")
    return app


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.css", "text/css; charset=utf-8"),
        ("a.js", "text/javascript; charset=utf-8"),
        ("a.mjs", "text/javascript; charset=utf-8"),
        ("deep/er/a.html", "text/html; charset=utf-8"),
        ("a.json", "application/json"),
        ("a.svg", "image/svg+xml"),
        ("été 1+1.PNG", "image/png"),
        ("a.wasm", "application/wasm"),
        ("a.txt.gz", "application/octet-stream"),
        ("LICENSE", "application/octet-stream"),
    ],
)
def test_a_file_is_served_as_it_is_with_its_type(project, client, name, kind):
    project.write(f"public/{name}", b"\xff\r\n")
    reply = client.get(f"/{name}")
    assert (reply.status, reply.headers["Content-Type"], reply.body) == (200, kind, b"\xff\r\n")
    assert reply.headers["X-Content-Type-Options"] == "nosniff"


def test_a_folder_is_answered_by_its_index_and_never_listed(project, client):
    project.write("public/docs/index.html", "index")
    assert client.get("/docs/").text == "index"
    assert client.get("/").status == 404


def test_a_file_wins_over_a_parameter_but_not_over_a_route_of_its_name(project, client):
    project.write("public/u/style.css", "the file")
    project.write("public/fixed.txt", "the file")
    answers = [client.get(path).text for path in ("/u/style.css", "/u/other.css", "/fixed.txt")]
    assert answers == ["the file", "the route", "the route"]


def test_only_get_and_head_reach_a_file(client):
    head = client.head("/digits.txt")
    assert (head.status, head.headers["Content-Length"], head.body) == (200, "10", b"")
    assert client.post("/digits.txt").status in (404, 405)


@pytest.mark.parametrize(
    "path", ["/members/a.txt", "/%6Dembers/a.txt", "//members/a.txt", "/./members/a.txt", "/x/../members/a.txt"]
)
def test_a_filter_guards_a_file_however_its_path_is_spelled(project, client, path):
    project.write("public/members/a.txt", "private")
    project.write("public/x/b.txt", "")
    assert client.get(path).status in (401, 404)


def test_an_unchanged_file_is_304_and_a_changed_one_is_sent_again(project, client):
    tag = client.get("/digits.txt").headers["ETag"]
    for asked in (tag, f"W/{tag}", f'"other", {tag}'):
        reply = client.get("/digits.txt", headers={"If-None-Match": asked})
        assert (reply.status, reply.headers["ETag"], reply.body) == (304, tag, b"")
    path = project.root / "public/digits.txt"
    saved = path.stat().st_mtime_ns
    path.write_text("9876543210")
    os.utime(path, ns=(saved, saved + 1_000_000))
    assert client.get("/digits.txt", headers={"If-None-Match": tag}).text == "9876543210"


@pytest.mark.parametrize(
    ("asked", "status", "text", "span"),
    [
        ("bytes=2-4", 206, "234", "bytes 2-4/10"),
        ("bytes=0-0", 206, "0", "bytes 0-0/10"),
        ("bytes=7-", 206, "789", "bytes 7-9/10"),
        ("bytes=-2", 206, "89", "bytes 8-9/10"),
        ("bytes=8-99", 206, "89", "bytes 8-9/10"),
        ("bytes=-99", 206, "0123456789", "bytes 0-9/10"),
        ("bytes=0-1,4-5", 200, "0123456789", None),
        ("bytes=-", 200, "0123456789", None),
        ("lines=1-2", 200, "0123456789", None),
    ],
)
def test_a_range_gives_those_bytes_or_if_it_is_odd_all_of_them(client, asked, status, text, span):
    reply = client.get("/digits.txt", headers={"Range": asked})
    assert (reply.status, reply.text, reply.headers.get("Content-Range")) == (status, text, span)


@pytest.mark.parametrize("asked", ["bytes=10-", "bytes=-0"])
def test_a_range_past_the_end_is_416(client, asked):
    reply = client.get("/digits.txt", headers={"Range": asked})
    assert (reply.status, reply.headers["Content-Range"]) == (416, "bytes */10")


def test_a_range_of_another_version_gives_the_whole_file(client):
    tag = client.get("/digits.txt").headers["ETag"]
    replies = [client.get("/digits.txt", headers={"Range": "bytes=8-", "If-Range": each}) for each in (tag, '"old"')]
    assert [reply.text for reply in replies] == ["89", "0123456789"]


@pytest.mark.parametrize(
    "path",
    [
        *("/../secret.txt", "/%2e%2e/secret.txt", "/..%2Fsecret.txt", "/..%5Csecret.txt", "/%252e%252e/secret.txt"),
        *("/{root}/secret.txt", "/../public-not/a.txt", "/link.txt", "/linked/a.txt", "/.env", "/%2Eenv"),
        *("/.git/config", "/to-dotfile.txt", "/digits.txt%00", "/digits.txt/", "/digits.txt/a", "/pipe", "/loop"),
        pytest.param("/" + "a" * 5000, id="a long name"),
    ],
)
def test_nothing_outside_public_no_dotfile_and_nothing_but_a_file_is_served(project, client, path):
    public = project.root / "public"
    for name in ("secret.txt", "public-not/a.txt", "public/.env", "public/.git/config"):
        project.write(name, "secret")
    links = {"link.txt": "../secret.txt", "linked": "../public-not", "to-dotfile.txt": ".env", "loop": "loop"}
    for name, target in links.items():
        (public / name).symlink_to(target)
    os.mkfifo(public / "pipe")
    assert client.get(path.format(root=project.root)).status == 404


def test_a_large_file_arrives_whole_or_in_part_over_a_socket(project):
    data = random.Random(1).randbytes(5 * 2**20 + 1)
    page = b"<body>" + b"words " * 2**19 + b"</body>"
    project.write("app.py", "from melee import App\napp = App()")
    project.write("public/film.mp4", data)
    project.write("public/report.html", page)
    server = project.start("dev")
    assert server.get("/film.mp4").body == data
    assert server.get("/film.mp4", headers={"Range": "bytes=5-3000000"}).body == data[5:3000001]
    shown = server.get("/report.html", headers={"Accept": "text/html", "Sec-Fetch-Dest": "document"}).body
    assert (shown[:12], shown[-7:]) == (b"<body>words ", b"</body>")


def test_a_data_folder_in_public_is_not_served(project):
    project.write("app.py", "from melee import App\napp = App()")
    project.write("public/database.txt", "beside it")
    server = project.start("serve", "--data", "public/data")
    for name in ("token", "store.sqlite"):
        assert (project.root / "public/data" / name).is_file()
        assert server.get(f"/data/{name}").status == 404
    assert server.get("/database.txt").text == "beside it"


@pytest.mark.parametrize("others", [{}, {"Range": "bytes=2-4"}, {"If-None-Match": "*"}], ids=str)
def test_a_stale_if_match_is_412(client, others):
    tag = client.get("/digits.txt").headers["ETag"]
    for stale in ('"old"', f"W/{tag}"):  # the comparison is the strong one
        reply = client.get("/digits.txt", headers={"If-Match": stale} | others)
        assert reply.status == 412 and "234" not in reply.text


def test_a_current_if_match_changes_nothing(client):
    tag = client.get("/digits.txt").headers["ETag"]
    for asked in (tag, "*", f'"other", {tag}'):
        reply = client.get("/digits.txt", headers={"If-Match": asked, "Range": "bytes=2-4"})
        assert (reply.status, reply.text) == (206, "234")


@pytest.mark.parametrize("asked", ["bytes=2-4", "bytes=10-"])
def test_a_range_on_head_is_ignored(client, asked):
    reply = client.head("/digits.txt", headers={"Range": asked})
    assert (reply.status, reply.headers["Content-Length"], reply.headers.get("Content-Range")) == (200, "10", None)


@pytest.mark.parametrize(
    ("name", "status"),
    [
        *((".well-known/security.txt", 200), (".well-known/acme-challenge/token", 200), (".well-known/.env", 404)),
        *((".well-known/.git/config", 404), ("deep/.well-known/x", 404), (".well-known-not/x", 404)),
    ],
)
def test_well_known_is_the_one_hidden_folder_that_is_served(project, client, name, status):
    project.write(f"public/{name}", "text")
    assert client.get(f"/{name}").status == status


def test_well_known_leads_to_no_other_hidden_file(project, client):
    project.write("public/.env", "secret")
    project.write("public/.well-known/x", "text")
    (project.root / "public/.well-known/link").symlink_to("../.env")
    assert [client.get(f"/.well-known/{name}").status for name in ("../.env", "link", "")] == [404] * 3
