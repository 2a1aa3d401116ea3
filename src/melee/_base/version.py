"""melee's version, which the build of a wheel reads from here."""

__version__ = "0.4.0"
