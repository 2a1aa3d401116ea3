import pytest
from faults_app import SERVED


@pytest.fixture
def served(project):
    project.write("app.py", SERVED)
    return project
