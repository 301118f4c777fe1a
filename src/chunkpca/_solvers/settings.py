"""Validation of the parameters of `PCA`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, TypeGuard, get_args

import numpy as np

from chunkpca._execution.resources import CPU_COUNT, Resources, get_default_memory, parse_bytes
from chunkpca._math.arrays import DType
from chunkpca._math.eigen import NComponents
from chunkpca._math.missing import MissingPolicy
from chunkpca._math.scaling import Standardize
from chunkpca._storage.location import redact_urls
from chunkpca.steps._base import Step

# The registry of solvers. Each name is a module of this package that defines `SOLVER`.
SolverName: TypeAlias = Literal["covariance", "gram", "krylov"]
MissingOption: TypeAlias = Literal["raise", "drop", "mean", "impute"]


@dataclass(frozen=True, eq=False)
class Settings(Resources):
    """The validated parameters of `PCA`, which documents them."""

    n_components: NComponents
    prepare: tuple[Step, ...]
    center: bool
    standardize: Standardize
    whiten: bool
    unit_length: bool
    feature_weight: object
    missing: MissingOption
    solver: SolverName | Literal["auto"]
    rtol: float | None
    min_overlap: float

    @property
    def fixed_count(self) -> int | None:
        """The number of components, or None if it depends on the data."""
        return self.n_components if isinstance(self.n_components, int) else None

    @property
    def effective_missing(self) -> MissingPolicy:
        """The policy for missing values within one pass. Imputation starts from the means."""
        return "mean" if self.missing == "impute" else self.missing

    @property
    def max_block_bytes(self) -> int:
        """The size above which blocks of rows are rechunked."""
        return self.memory // 2

    def get_rtol(self, dtype: DType) -> float:
        """Return `rtol`, or its default for an input of `dtype`."""
        return self.rtol or (1e-5 if is_narrow_float(dtype) else 1e-9)


PARAMETER_NAMES = tuple(field.name for field in fields(Settings))


def is_narrow_float(dtype: DType) -> bool:
    """Return whether `dtype` is float16 or float32."""
    return dtype.kind == "f" and dtype.itemsize <= 4


def parse_settings(**parameters: object) -> Settings:
    """Validate `parameters`, and use the defaults for those that are omitted."""
    values = {}
    for name, (default, parse) in _PARSERS.items():
        values[name] = parse(name, parameters.get(name, default))
    return Settings(**values)


def _parse_choice(choices: Sequence[object], name: str, value: object) -> object:
    if isinstance(value, str | bool | np.bool_) and value in choices:
        return choices[choices.index(value)]
    raise _create_error(name, value, " or ".join(map(repr, choices)))


def _parse_n_components(name: str, value: object) -> object:
    if value is None or (isinstance(value, str) and value in ("mle", "parallel")):
        return value
    if _is_integer(value) and int(value) >= 0:
        return int(value)
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise _create_error(name, value, "a count, a fraction below 1, 'mle', 'parallel' or None")


def _parse_steps(name: str, value: object) -> tuple[Step, ...]:
    if value is None:
        return ()
    steps = [value] if isinstance(value, Step) else value
    if isinstance(steps, list | tuple) and all(isinstance(step, Step) for step in steps):
        return tuple(steps)
    raise _create_error(name, value, "a list of steps, such as [steps.Log1p()]")


def _parse_feature_weight(name: str, value: object) -> object:
    return _parse_choice(["coslat"], name, value) if isinstance(value, str) else value


def _parse_rtol(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, Real) and 0 < float(value) < 1:
        return float(value)
    raise _create_error(name, value, "a number between 0 and 1, or None")


def _parse_fraction(name: str, value: object) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1:
        return float(value)
    raise _create_error(name, value, "a number from 0 to 1")


def _parse_memory(name: str, value: Any) -> int:
    if isinstance(value, str) and value == "auto":
        return get_default_memory()
    with suppress(ValueError, TypeError, OverflowError):
        if (size := int(parse_bytes(value))) > 0:
            return size
    raise _create_error(name, value, "a size such as '2GB', a number of bytes, or 'auto'")


def _parse_n_jobs(name: str, value: object) -> int:
    if value is None:
        return CPU_COUNT
    if _is_integer(value) and (count := int(value)):
        return count if count > 0 else max(CPU_COUNT + 1 + count, 1)
    raise _create_error(name, value, "a number of threads, or None or -1 for every core")


def _is_integer(value: object) -> TypeGuard[Integral]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _create_error(name: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{name} must be {expected}; got {redact_urls(repr(value))}.")


_parse_bool = partial(_parse_choice, (True, False))
# The default and the parser of each parameter.
_PARSERS: dict[str, tuple[object, Callable[[str, object], Any]]] = {
    "n_components": (None, _parse_n_components),
    "prepare": (None, _parse_steps),
    "center": (True, _parse_bool),
    "standardize": (False, partial(_parse_choice, (True, False, "sample"))),
    "whiten": (False, _parse_bool),
    "unit_length": (False, _parse_bool),
    "feature_weight": (None, _parse_feature_weight),
    "missing": ("raise", partial(_parse_choice, get_args(MissingOption))),
    "solver": ("auto", partial(_parse_choice, ("auto", *get_args(SolverName)))),
    "rtol": (None, _parse_rtol),
    "min_overlap": (0.5, _parse_fraction),
    "memory": ("auto", _parse_memory),
    "n_jobs": (None, _parse_n_jobs),
    "progress": ("auto", partial(_parse_choice, ("auto", True, False))),
}
