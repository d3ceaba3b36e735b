"""For the few tests that `make oldest` cannot run as they are."""

from importlib.metadata import version

from packaging.version import Version


def older(package, than):
    return Version(version(package)) < Version(than)
