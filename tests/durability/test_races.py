"""An operator's look opens an object's file beside the worker, at any moment of that object's life."""

import sys

import pytest
from support import LONG

# In a process of its own, since the fault that this guards against is a SIGBUS.
SCRIPT = """
    import sys, threading
    from concurrent.futures import ThreadPoolExecutor
    from melee import App, Durable

    class Note(Durable):
        def swap(self, text):
            before = self.storage.get("text")
            self.storage.put("text", text)
            return before

        def discard(self):
            self.destroy()

    def look(how):
        looks = 0
        while not done.wait(0.0001):
            looks += how() is not None
        return looks

    def check():
        assert not (failed := app.operator.check()["active"]["failed"]), failed
        return True

    app, note, done = App(classes=[Note]), Note.get("a"), threading.Event()
    sys.setswitchinterval(1e-5)
    with app.open("data"), ThreadPoolExecutor() as threads:
        looks = threads.map(look, [check, *[lambda: app.operator.inspect(Note, "a")] * 3])
        try:
            for life in range(int(sys.argv[1])):
                assert note.swap(life) is None, "a destroyed object came back"
                assert note.swap(None) == life, "a write was lost"
                note.swap("last words")
                note.discard()
        finally:
            done.set()
        assert sum(looks) > 0
"""


@pytest.mark.slow
def test_looking_at_an_object_while_it_is_destroyed_and_made_again_harms_neither_side(project):
    project.write("script.py", SCRIPT)
    done = project.run(sys.executable, "script.py", "2000" if LONG else "60", timeout=600)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
