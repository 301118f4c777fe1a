"""Exact PCA of data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chunkpca import steps
    from chunkpca._data.options import source
    from chunkpca._io.targets import target
    from chunkpca._model.moments import Moments, moments
    from chunkpca._solvers.base import Plan
    from chunkpca.estimator import PCA

__all__ = ["PCA", "Moments", "Plan", "moments", "source", "steps", "target"]

# Imported on first use, so that the command line starts quickly and workers import less.
_LAZY_IMPORTS = {
    "PCA": "estimator",
    "Moments": "_model.moments",
    "Plan": "_solvers.base",
    "moments": "_model.moments",
    "source": "_data.options",
    "target": "_io.targets",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_IMPORTS:
        return getattr(import_module(f"chunkpca.{_LAZY_IMPORTS[name]}"), name)
    if name in ("plot", "steps"):
        return import_module(f"chunkpca.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version("chunkpca")
    raise AttributeError(f"module 'chunkpca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__", "plot"]
