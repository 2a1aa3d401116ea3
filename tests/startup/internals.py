"""melee's own top-level names, in either form, for the few tests that must reach past the public ones.

`internals.Store` reads one. `internals.IDLE_SECONDS = 0.5` sets one in every module that has imported it.
"""

import sys

import melee


def namespaces():
    return [vars(module) for name, module in sys.modules.copy().items() if name.partition(".")[0] == melee.__name__]


def _holders(name):
    if not (found := [namespace for namespace in namespaces() if name in namespace]):
        raise AttributeError(f"melee has no top-level name {name}.")
    return found


class _Internals:
    @property
    def __dict__(self):
        """Has `monkeypatch` and `mock` put the old value back, where they would otherwise delete the name."""
        return {name: value for namespace in namespaces() for name, value in namespace.items()}

    def __getattr__(self, name):
        return _holders(name)[0][name]

    def __setattr__(self, name, value):
        for namespace in _holders(name):
            namespace[name] = value


internals = _Internals()
