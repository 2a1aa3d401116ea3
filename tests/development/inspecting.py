"""What the inspector's tests share."""

import html
import re
from urllib.parse import urlencode


def address(id, cls="Ride"):
    return f"/_melee/object?{urlencode({'class': cls, 'id': id})}"


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def words(reply, part=None):
    """The text of a page, or of the section with that id."""
    assert reply.status == 200, reply.text
    markup = re.sub(r"(?s)<(style|script)>.*?</\1>", "", reply.text)
    markup = markup.partition(f'id="{part}"')[2].partition("</section>")[0] if part else markup
    return text_of(markup)


def call(server, cls, method, *calls):
    """Posts to an app's route /call/:cls/:method. Each call is an id and then the arguments."""
    return server.post(f"/call/{cls}/{method}", json_body=calls)
