"""HTTP without Trio: requests, responses, live pages, events, WebSockets, error pages.

Other packages may use the names below, and nothing else from here.
"""

from .forms import Fields as Fields
from .forms import Headers as Headers
from .forms import Upload as Upload
from .live_pages import MORPH_SCRIPT as MORPH_SCRIPT
from .live_pages import add_script as add_script
from .notices import PAGE_HEADERS as PAGE_HEADERS
from .notices import Edition as Edition
from .notices import add_developers_script as add_developers_script
from .notices import developers_script as developers_script
from .notices import local_path as local_path
from .notices import own_views as own_views
from .notices import show_as_page as show_as_page
from .protocols import PageViewer as PageViewer
from .protocols import Viewer as Viewer
from .protocols import WebSocket as WebSocket
from .protocols import frame_protocol as frame_protocol
from .protocols import load_wsproto as load_wsproto
from .requests import Exchange as Exchange
from .requests import Request as Request
from .responses import Answer as Answer
from .responses import Chunks as Chunks
from .responses import FilePart as FilePart
from .responses import Handshake as Handshake
from .responses import Response as Response
from .responses import halt as halt
from .responses import join as join
from .responses import live as live
from .responses import plain_response as plain_response
from .responses import redirect as redirect
from .responses import render as render
from .site import Site as Site
from .site import refuse_cross_origin as refuse_cross_origin
from .troubles import answer_about_trouble as answer_about_trouble
from .wire import ClientExchange as ClientExchange
from .wire import RequestReader as RequestReader
from .wire import pull_chunks as pull_chunks
from .wire import serialize as serialize
