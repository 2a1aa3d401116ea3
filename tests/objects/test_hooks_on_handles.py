"""Only melee runs a client's hooks. A handle, a command and an object route cannot."""

import ast

import pytest
from contract_app import assert_refused

import melee
from melee import App, BuildError, Durable, RemoteError

HOOKS = {"on_connect": ["ann"], "on_message": ["ann", "hello"], "on_disconnect": ["ann"]}
EACH_HOOK = pytest.mark.parametrize("hook", HOOKS)
SOURCE = """
import melee

app = melee.App()

class Room(melee.Durable):
    def on_connect(self, client): print("the hook ran")
    def on_message(self, client, message): print("the hook ran")
    def on_disconnect(self, client): print("the hook ran")
    def on_sale(self): pass
"""
ran = []


class Hooks(Durable):
    def on_connect(self, client):
        ran.append("on_connect")

    def on_message(self, client, message=None):
        ran.append("on_message")

    def on_disconnect(self, client):
        ran.append("on_disconnect")


class Room(Hooks):
    def tell(self, hook):
        self.outbox.send(getattr(Room.get("other"), hook), *HOOKS[hook])

    def on_sale(self):
        self.on_message(None, "sold")


@pytest.fixture
def melee_app():
    ran.clear()
    app = App(classes=[Hooks, Room])
    app.get("/room")(lambda request: melee.join(Room.get("a")))
    return app


@EACH_HOOK
@pytest.mark.parametrize("cls", [Hooks, Room], ids=["its own", "inherited"])
def test_a_handle_has_no_hook(sandbox, cls, hook):
    with pytest.raises(AttributeError, match=hook):
        getattr(cls.get("a"), hook)
    assert hook not in dir(cls.get("a"))


@EACH_HOOK
def test_no_message_can_be_sent_to_one(sandbox, hook):
    with pytest.raises(RemoteError, match=hook):
        Room.get("a").tell(hook)


@EACH_HOOK
def test_an_operator_cannot_call_one(sandbox, hook):
    with pytest.raises((melee.Error, AttributeError), match=hook):
        sandbox.operator.call(Room, "a", hook, HOOKS[hook])
    assert (ran, sandbox.operator.objects()) == ([], [])


@EACH_HOOK
def test_an_object_route_to_one_is_a_fault_of_the_build(project, hook):
    app = App(classes=[Room], root=project.root)
    with pytest.raises(BuildError, match=hook):
        app.post("/rooms/:id", to=getattr(Room, hook), redirect="/", create=True)
        app.sandbox().close()


def test_they_still_run_for_a_client_and_through_self(sandbox):
    ann = sandbox.client.websocket("/room")
    ann.send("hello")
    ann.close()
    sandbox.settle()
    Room.get("a").on_sale()
    assert ran == [*HOOKS, "on_message"]


def test_the_command_refuses_one(project):
    project.write("app.py", SOURCE)
    done = project.melee("call", "Room", "a", "on_disconnect", '"ann"')
    assert_refused(done, "on_disconnect")
    assert "the hook ran" not in done.stdout


def test_the_list_of_what_handles_have_leaves_them_out(project):
    project.write("app.py", SOURCE)
    assert project.melee("build").returncode == 0
    stubs = ast.parse((project.data / "objects.pyi").read_text("utf-8"))
    names = {node.name for node in ast.walk(stubs) if isinstance(node, ast.FunctionDef)}
    assert names & {*HOOKS, "on_sale"} == {"on_sale"}
