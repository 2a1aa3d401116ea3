"""App, embedding, reloading.

Other packages may use the names below, and nothing else from here.
"""

from .app import App as App
from .loading import AppModule as AppModule
from .reloading import Reloader as Reloader
