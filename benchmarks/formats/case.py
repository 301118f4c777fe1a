from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    write: Callable  # (directory, matrix) -> path
    read: Callable  # (path) -> anything: the format's own library, reading it all
    request: Callable  # (path) -> what PCA.fit is given
    rows: Callable = lambda X: X  # (dense matrix) -> the matrix that is written
