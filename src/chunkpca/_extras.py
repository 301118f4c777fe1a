"""Optional dependencies, which are imported on first use."""

from importlib import import_module
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`. If a package is not installed, raise an error that names `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs the package {error.name!r}, which comes with the extra "
            f"chunkpca[{extra}]. Install chunkpca with that extra."
        ) from error
