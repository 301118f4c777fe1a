"""Sequentially read tables: queries, datasets, Arrow streams and Arrow files."""

import numpy as np
import pytest
from conformance import Conformance, as_array
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

pa = pytest.importorskip("pyarrow")
arrow_dataset = pytest.importorskip("pyarrow.dataset")
feather = pytest.importorskip("pyarrow.feather")
pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("chunkpca._formats.table.BLOCK_BYTES", 2**13)


def create_table(X):
    return pa.table({"id": np.arange(len(X)), "emb": X.tolist()})


class Exporter:
    def __init__(self, table):
        self.table = table

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


def write_parquet_dataset(table, directory):
    for number, start in enumerate(range(0, len(table), 250)):
        pq.write_table(table[start : start + 250], directory / f"{number}.parquet")
    return arrow_dataset.dataset(sorted(map(str, directory.glob("*.parquet"))))


def write_feather_file(table, directory):
    feather.write_feather(table, directory / "x.feather", chunksize=70)
    return directory / "x.feather"


def write_stream_file(table, directory):
    with pa.ipc.new_stream(directory / "x.arrow", table.schema) as writer:
        writer.write_table(table, 70)
    return directory / "x.arrow"


def create_hugging_face_dataset(table, _):
    return pytest.importorskip("datasets").Dataset(table)


def write_delta_table(table, directory):
    deltalake = pytest.importorskip("deltalake")
    for rows in (table[:3], table):
        deltalake.write_deltalake(directory / "delta", rows, mode="overwrite")
    return deltalake.DeltaTable(directory / "delta").to_pyarrow_dataset()


INPUT_FACTORIES = {
    "C stream": lambda table, _: Exporter(table),
    "dataset": write_parquet_dataset,
    "scanner": lambda table, _: arrow_dataset.dataset(table).scanner(batch_size=70),
    "polars": lambda table, _: pytest.importorskip("polars").from_arrow(table).lazy(),
    "DuckDB": lambda table, _: pytest.importorskip("duckdb").connect().from_arrow(table),
    "Hugging Face": create_hugging_face_dataset,
    "Hugging Face stream": lambda table, _: create_hugging_face_dataset(
        table, _
    ).to_iterable_dataset(3),
    "Delta": write_delta_table,
    "Feather": write_feather_file,
    "stream file": write_stream_file,
}


class TestScans(Conformance):
    @pytest.fixture(params=["C stream", "dataset", "Feather"])
    def stored(self, request, tmp_path):
        return lambda X: INPUT_FACTORIES[request.param](create_table(X), tmp_path)


@pytest.mark.parametrize("input_kind", INPUT_FACTORIES)
def test_every_pass_reads_all_rows(input_kind, tmp_path, B):
    is_missing = B[:, 0] > 9
    columns = {
        "a": pa.array(B[:, 0], mask=is_missing),
        "name": ["x"] * len(B),
        "b": -np.arange(len(B)),
    }
    dataset = open_dataset(
        INPUT_FACTORIES[input_kind](pa.table(columns | {"w": B[:, 1]}), tmp_path),
        covariate_names=["w"],
    )
    expected = np.c_[np.where(is_missing, np.nan, B[:, 0]), columns["b"]]
    for _ in range(2):
        blocks = list(dataset.read_blocks())
        assert max(block.values.nbytes for block in blocks) <= 2**13
        assert_array_equal(np.concatenate([block.values for block in blocks]), expected)
        assert_array_equal(np.concatenate([block.covariates["w"] for block in blocks]), B[:, 1])


@pytest.mark.parametrize("input_kind", INPUT_FACTORIES)
def test_passthrough_ids_align_with_scores(input_kind, tmp_path, B):
    data = source(INPUT_FACTORIES[input_kind](create_table(B), tmp_path), keep="id")
    PCA(2).fit_transform(data, out=tmp_path / "scores.parquet")
    written = pq.read_table(tmp_path / "scores.parquet").to_pandas()
    assert_array_equal(written.pop("id"), np.arange(len(B)))
    assert_allclose(written, compute_scores(B, 2), atol=1e-9)


def test_hugging_face_shuffle_selection_and_transform_apply(B):
    dataset = create_hugging_face_dataset(create_table(B), None).shuffle(seed=0).select(range(300))
    rows = B[list(dataset["id"])]
    assert_allclose(as_array(PCA(2).fit_transform(dataset)), compute_scores(rows, 2), atol=1e-9)
    assert_fits(
        PCA().fit(dataset.with_transform(lambda item: {"v": np.abs(item["emb"])})), abs(rows)
    )
    assert PCA().fit(dataset.with_format("numpy", ["id"])).feature_names_in_ == ["id"]


def test_hugging_face_class_labels_are_excluded():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"x": [1.0, 2, 4], "label": [0, 1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert open_dataset(dataset).schema.excluded_columns == {"label": "categories"}


def test_open_duckdb_relation_does_not_block_connection(B):
    connection = pytest.importorskip("duckdb").connect()
    dataset = open_dataset(connection.from_arrow(create_table(B)))
    assert connection.sql("select 7").fetchall() == [(7,)]
    assert sum(block.n_rows for block in dataset.read_blocks()) == len(B)


def test_one_shot_stream_loses_no_rows(B):
    data = Exporter(create_table(B).to_reader(70))
    assert_fits(pca := PCA().fit(data), B)
    with pytest.raises(ValueError, match="only once"):
        as_array(pca.transform(data))


@pytest.mark.parametrize("store", [write_feather_file, write_stream_file])
def test_truncated_file_error_names_path(store, tmp_path, B):
    path = store(create_table(B), tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"x\.\w+ is damaged"):
        PCA().fit(path)


def test_dataset_filter_and_hive_columns_apply(tmp_path, B):
    table = pa.table({"x": B[:, 0], "year": np.arange(len(B)) // 500})
    pq.write_to_dataset(table, tmp_path, ["year"], row_group_size=200, use_threads=False)
    dataset = arrow_dataset.dataset(tmp_path, partitioning="hive")
    X = table.to_pandas().to_numpy()
    assert_fits(PCA().fit(dataset), X)
    assert_fits(PCA().fit(dataset.filter(arrow_dataset.field("year") > 1)), X[1000:])


def test_delta_directory_is_rejected(tmp_path, B):
    dataset = write_delta_table(create_table(B), tmp_path)
    with pytest.raises(ValueError, match="to_pyarrow_dataset"):
        PCA().fit(tmp_path / "delta")
    assert_fits(PCA().fit(dataset), B)


def test_stream_opened_twice_loses_no_rows(B, tmp_path):
    def create_stream():
        table = create_table(B)
        return Exporter(pa.RecordBatchReader.from_batches(table.schema, table.to_batches(100)))

    PCA().plan(stream := create_stream())
    assert_fits(PCA().fit(stream), B)
    with pytest.raises(ValueError, match="read only once"):
        PCA().fit_transform(create_stream(), out=tmp_path / "scores.npy")


@pytest.fixture(params=["polars", "duckdb", "duckdb directory", "union"])
def scan_directory(request):
    """A function that opens the Parquet files of a directory as a query."""
    if request.param == "union":
        return lambda path: arrow_dataset.dataset([arrow_dataset.dataset(path)])
    library = pytest.importorskip(request.param.split()[0])
    scan = library.scan_parquet if request.param == "polars" else library.read_parquet
    return lambda path: scan(str(path if "directory" in request.param else path / "*.parquet"))


def test_query_reports_every_file_that_it_reads(scan_directory, tmp_path, B):
    paths = [tmp_path / f"{index}.parquet" for index in range(5)]
    for path in paths:
        PCA(2).fit_transform(B, out=path)
    assert sorted(open_dataset(scan_directory(tmp_path)).provenance.local_paths) == list(
        map(str, paths)
    )
    original = paths[3].read_bytes()
    with pytest.raises((ValueError, FileExistsError), match="input"):
        PCA(1).fit_transform(scan_directory(tmp_path), out=paths[3], overwrite=True)
    assert paths[3].read_bytes() == original


def test_row_numbers_of_a_scanned_file_are_an_index(scan_directory, tmp_path, B):
    columns = {"#": np.arange(1, len(B) + 1)} | {f"x{index}": x for index, x in enumerate(B.T)}
    pq.write_table(pa.table(columns), tmp_path / "x.parquet")
    assert_fits(PCA().fit(scan_directory(tmp_path)), B)


def test_dataset_subclass_is_read_through_to_batches(B):
    class ForeignDataset(arrow_dataset.InMemoryDataset):
        """Has fragments with another interface, as a LanceDataset does."""

        def get_fragments(self):
            return [object()]

    assert_fits(PCA().fit(ForeignDataset(create_table(B))), B)
