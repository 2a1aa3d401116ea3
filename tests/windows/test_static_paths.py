"""Windows has many names for one file. A URL reaches a file only under public/, and only by the file's own name."""

import re
from urllib.parse import quote

import pytest

pytestmark = pytest.mark.slow

SECRET = "for nobody's eyes"
OUTSIDE = [
    *("../secret.txt", r"..\secret.txt", r"css\..\..\secret.txt", "css/../../secret.txt", ".. /secret.txt"),
    *(".../secret.txt", "C:../secret.txt", r"\secret.txt", "../public-not/secret.txt", r"..\.melee\token"),
]
HIDDEN = [".env", ".env.", ".env::$DATA", "C:.env", r"css\..\.env", r"css\.git\config", "css/.git/config", "ENV~1"]
OTHER_NAMES = [
    *(r"css\site.css", "css/site.css.", "css/site.css ", "css./site.css", "css /site.css", "css/site.css::$DATA"),
    *("css::$INDEX_ALLOCATION/site.css", "CSS/site.css", "css/SITE.CSS", "css/sIte.css", "C:css/site.css"),
    *("css/site.cs?", "css/site.<", "css/site.css/", "css/A-LONG~1.TXT", "css/site.css\0"),
]
DEVICES = ["CON", "con.txt", "css/NUL", "nul .txt", "AUX", "COM1", "CONIN$", "C:", "C:/"]


@pytest.fixture(scope="module", autouse=True)
def files(pulse):
    for name in ("secret.txt", "public-not/secret.txt", "public/.env", "public/css/.git/config"):
        pulse.write(name, SECRET)
    for name in ("css/site.css", "css/a-long-name.txt", "css/deep/Zoë 雪.txt", "docs/index.html", "console.txt"):
        pulse.write(f"public/{name}", name)


def spellings(path):
    """As raw as a request can have it, with all but the slashes encoded, and with every byte encoded."""
    raw = re.sub(r"[^!-~]|\?", lambda found: quote(found[0]), path)
    return {raw, quote(path), "".join(f"%{byte:02X}" for byte in path.encode())}


def test_ordinary_files_are_served_from_subfolders(dev):
    for name in ("css/site.css", "css/deep/Zoë 雪.txt", "console.txt"):
        assert dev.get(f"/{quote(name)}") == name
    assert "docs/index.html" in dev.get("/docs/")


def test_a_large_file_is_served_byte_for_byte(pulse, dev):
    content = bytes(range(256)) * 4096 + b"\r\n\x1a\n"  # which a file in text mode would change
    (pulse.root / "public/large.bin").write_bytes(content)
    with dev.response("GET", "/large.bin") as response:
        assert response.read() == content


def assert_none_is_served(dev, paths):
    answers = {url: dev.request("GET", f"/{url}") for path in paths for url in spellings(path)}
    assert {url: status for url, (status, text) in answers.items() if status not in (400, 404) or SECRET in text} == {}


def test_no_url_reaches_a_file_outside_public(pulse, dev):
    secret = pulse.root / "secret.txt"
    assert_none_is_served(dev, [*OUTSIDE, str(secret), secret.as_posix(), rf"\\?\{secret}"])


def test_no_url_reaches_a_hidden_file(dev):
    assert_none_is_served(dev, HIDDEN)


def test_no_url_reaches_a_file_by_another_name(dev):
    assert_none_is_served(dev, OTHER_NAMES)


def test_no_url_opens_a_device(dev):
    assert_none_is_served(dev, DEVICES)
