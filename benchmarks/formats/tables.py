"""Parquet and CSV, against Arrow's own readers."""

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from formats.case import Case

ROW_GROUP = 50_000


def _to_column_table(X):
    return pa.table({f"x{index}": column for index, column in enumerate(X.T)})


def _write_lists(directory, X):
    lists = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
    pq.write_table(pa.table({"emb": lists}), directory / "lists.parquet", row_group_size=ROW_GROUP)
    return directory / "lists.parquet"


def _write_columns(directory, X):
    pq.write_table(_to_column_table(X), directory / "columns.parquet", row_group_size=ROW_GROUP)
    return directory / "columns.parquet"


def _write_csv(directory, X):
    pyarrow.csv.write_csv(_to_column_table(X), directory / "table.csv")
    return directory / "table.csv"


CASES = {
    "Parquet, list column": Case(_write_lists, pq.read_table, str),
    "Parquet, many columns": Case(_write_columns, pq.read_table, str),
    "CSV": Case(_write_csv, pyarrow.csv.read_csv, str),
}
