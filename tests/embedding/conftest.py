import pytest

from embedding.programs import OBJECTS, PROGRAM, Program


@pytest.fixture
def start(project):
    """Starts a program. It has yet to open the app."""
    project.write("objects.py", OBJECTS)
    project.write("program.py", PROGRAM)
    programs = []

    def start(env=None):
        programs.append(Program(project, env or {}))
        return programs[-1]

    yield start
    for program in programs:
        program.kill()
