"""Where pydantic cannot be imported, skips each test and each module that asks for it, itself or through melee."""

import sys

import pytest

_REASON = "it needs pydantic, which cannot be imported here"


class _Watch:
    """A finder of modules, and a plugin. melee turns a failed import into errors of several kinds, so this notes it."""

    was_asked = False

    def find_spec(self, name, path=None, target=None):
        if name in ("pydantic", "pydantic_core"):
            self.was_asked = True
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _skip_if_asked(self, report, path):
        if self.was_asked:
            self.was_asked = False
            report.outcome = "skipped"
            report.longrepr = (str(path), 1, f"Skipped: {_REASON}")
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        return self._skip_if_asked((yield), collector.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        return self._skip_if_asked((yield), item.path)


def pytest_configure(config):
    try:
        import pydantic_core  # noqa: F401
    except ImportError:
        watch = _Watch()
        sys.meta_path.insert(0, watch)
        config.pluginmanager.register(watch)
