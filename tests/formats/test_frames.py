import datetime
from dataclasses import replace

import numpy as np
import pytest
from conformance import Conformance, as_array
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
dd = pytest.importorskip("dask.dataframe")


def create_frame(X, **extra_columns):
    return pd.DataFrame(X, columns=[f"x{index}" for index in range(X.shape[1])]).assign(
        **extra_columns
    )


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("chunkpca._formats.table.BLOCK_BYTES", 2**13)


@pytest.fixture
def labelled_frame(B):
    rows = np.arange(len(B))
    ids = pd.array([None, *(2**60 + rows[1:])], "Int64")
    frame = create_frame(B, id=ids, group=pd.Categorical(np.where(rows < 1500, "a", "b")))
    return frame.set_axis(pd.Index(3 * rows, name="key"))


class TestPandas(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: create_frame(X, name="a", day=pd.Timestamp("2020-01-01"))


class TestNullablePandas(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: source(create_frame(X).astype({"x1": "Float64", "x2": object}))


class TestArrow(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: pa.concat_tables(pa.table({"v": x.tolist()}) for x in np.split(X, [99]))


class TestPolars(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: pytest.importorskip("polars").DataFrame(X)


class TestDask(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: dd.from_pandas(create_frame(X, name="a"), npartitions=4)


class TestRecordBatches(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: lambda: iter(pa.table(create_frame(X)).to_batches(170))


class TestDicts(Conformance):
    @pytest.fixture
    def stored(self):
        return lambda X: lambda: ({"id": np.arange(len(x)), "v": x} for x in np.split(X, [99]))


def test_unwrapped_frame_returns_array(labelled_frame, B):
    result = PCA(2).fit_transform(labelled_frame.drop(columns="id"))
    assert type(result) is np.ndarray
    assert_allclose(result, compute_scores(B, 2), atol=1e-9)


@pytest.mark.parametrize("kind", ["pandas", "dask", "iterator", "file"])
def test_result_has_index_and_passthrough_columns(labelled_frame, B, kind, tmp_path):
    keep = ["id", "group"]
    pca = PCA(2).fit(source(labelled_frame, keep=keep))
    if kind == "dask":
        result = pca.transform(source(dd.from_pandas(labelled_frame, 3), keep=keep)).compute()
    elif kind == "iterator":
        chunks = (labelled_frame.iloc[index : index + 700] for index in range(0, len(B), 700))
        result = pd.concat(pca.transform(source(chunks, keep=keep)))
    elif kind == "file":
        pca.transform(source(labelled_frame, keep=keep), out=tmp_path / "scores.parquet")
        result = pd.read_parquet(tmp_path / "scores.parquet")
    else:
        result = pca.transform(source(labelled_frame, keep=keep))
    pd.testing.assert_frame_equal(result[keep], labelled_frame[keep], check_categorical=False)
    assert_allclose(result[["pca0", "pca1"]], compute_scores(B, 2), atol=1e-9)


def test_result_has_input_frame_type(B):
    polars = pytest.importorskip("polars")
    table = pa.table({"id": [f"{row:05}" for row in range(len(B))], "v": B.tolist()})
    for data in (table, polars.from_arrow(table)):
        result = PCA(2).fit_transform(source(data, keep="id"))
        assert type(result) is type(data)
        assert pa.table(result)["id"].to_pylist() == table["id"].to_pylist()
        assert_allclose(result["pca1"].to_numpy(), compute_scores(B, 2)[:, 1], atol=1e-9)


@pytest.mark.parametrize("wrap", [lambda frame: frame, lambda frame: dd.from_pandas(frame, 3)])
def test_object_column_types_are_inferred_from_values(B, wrap):
    import dask

    frame = pd.DataFrame({"day": datetime.date(2020, 1, 1), "emb": list(B)})
    with dask.config.set({"dataframe.convert-string": False}):
        data = source(wrap(frame), keep="day")
    pca = PCA(2).fit(data)
    assert_fits(pca, B)
    assert set(pca.transform(data)["day"]) == {datetime.date(2020, 1, 1)}


def test_string_in_numeric_column_raises():
    with pytest.raises(ValueError, match=r"'b'.*oops"):
        PCA().fit(pd.DataFrame({"a": [1.0, 2, 4], "b": [1, "oops", 3.5]}))


def test_integer_labels_are_not_feature_names(B):
    assert not hasattr(PCA().fit(pd.DataFrame(B)), "feature_names_in_")


@pytest.mark.parametrize("is_bare", [True, False])
def test_non_string_labels_are_aligned(tmp_path, B, is_bare):
    frame = pd.DataFrame(B, columns=range(2001, 2006))
    PCA(2).fit(frame if is_bare else source(frame)).save(tmp_path / "model.npz")
    pca = PCA.load(tmp_path / "model.npz")
    assert hasattr(pca, "feature_names_in_") != is_bare
    for data in (frame.iloc[:, ::-1], source(pd.DataFrame(B)), pd.DataFrame(B), B):
        assert_allclose(pca.transform(data), compute_scores(B, 2), atol=1e-9)
    with pytest.raises(ValueError, match="2001"):
        pca.transform(frame.set_axis(range(2002, 2007), axis=1))


def test_permuted_default_labels_are_rejected(B):
    pca = PCA(2).fit(source(frame := pd.DataFrame(B)))
    with pytest.raises(ValueError, match="columns 0 to 4 in another order"):
        pca.transform(source(frame.iloc[:, ::-1]))


def test_columns_are_matched_by_name(B):
    pca = PCA(2).fit(create_frame(B))
    result = pca.transform(source(create_frame(B, more=1.0).iloc[:, ::-1]))
    assert_allclose(result, compute_scores(B, 2), atol=1e-9)
    with pytest.raises(ValueError, match="has no 'x3'"):
        pca.transform(source(create_frame(B).drop(columns="x3")))


def test_passthrough_name_conflict_raises(B):
    with pytest.raises(ValueError, match="passthrough column 'pca0'"):
        PCA(2).fit_transform(source(create_frame(B, pca0="a"), keep="pca0"))


def test_filtered_dask_frame_fits_in_one_pass_and_transforms_lazily(B):
    row_counts = []

    def count_rows(partition):
        row_counts.append(len(partition))
        return partition

    frame = dd.from_pandas(create_frame(B), 5).map_partitions(count_rows, meta=create_frame(B[:0]))
    frame, rows = frame[(frame.x0 > 0) & (frame.index.to_series() >= 400)], B[:, 0] > 0
    rows[:400] = False
    pca = PCA().fit(frame)
    result = pca.transform(frame)
    assert (pca.n_passes_, sum(row_counts)) == (1, len(B))
    assert_fits(pca, B[rows])
    assert_array_equal(result.compute().index, np.flatnonzero(rows))


def test_pandas_chunk_iterator(B, tmp_path):
    create_frame(B).to_csv(tmp_path / "x.csv", index=False)
    with pd.read_csv(tmp_path / "x.csv", chunksize=300) as chunks:
        assert_fits(PCA().fit(chunks), B)


def test_column_type_change_in_stream_raises(B):
    with pytest.raises(ValueError, match=r"Block 1.*'late'"):
        PCA().fit(iter([create_frame(B, late="?"), create_frame(B, late=1.0)]))


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".tsv"])
@pytest.mark.parametrize("wrap", [np.asarray, create_frame])
def test_table_output_round_trips_exactly(B, tmp_path, suffix, wrap):
    pca = PCA(2).fit(B)
    result = pca.transform(wrap(B), out=tmp_path / f"scores{suffix}")
    assert list(result.columns) == ["pca0", "pca1"]
    assert_array_equal(as_array(result), pca.transform(wrap(B)))
    empty = pca.transform(wrap(B[:0]), out=tmp_path / f"scores{suffix}", overwrite=True)
    assert as_array(empty).shape == (0, 2)


def test_table_output_rejects_unnamed_sample_axes(B, tmp_path):
    with pytest.raises(ValueError, match="2 axes"):
        PCA(2).fit_transform(source(B.reshape(40, 50, 5), features=2), out=tmp_path / "x.csv")
    assert not list(tmp_path.iterdir())


def test_list_view_column(B):
    emb = pa.array(B.tolist(), pa.list_view(pa.float64()))
    assert_fits(PCA().fit(pa.table({"id": np.arange(len(B)), "emb": emb})[5:]), B[5:])


@pytest.mark.parametrize("is_lazy", [False, True])
def test_polars_int128_columns(B, is_lazy, tmp_path):
    polars = pytest.importorskip("polars")
    ids = [2**126 + row for row in range(len(B))]
    wide = {"id": ids, "n": range(len(B))}
    frame = polars.DataFrame(B).hstack(
        [polars.Series(*item, polars.Int128) for item in wide.items()]
    )
    data = source(frame.lazy() if is_lazy else frame, keep="id")
    assert_fits(pca := PCA(3).fit(data), np.c_[B, np.arange(len(B))])
    pca.transform(data, out=tmp_path / "scores.parquet")
    assert pd.read_parquet(tmp_path / "scores.parquet")["id"].tolist() == list(map(str, ids))


@pytest.mark.parametrize("wrap", [pd.DataFrame, pa.table, lambda frame: dd.from_pandas(frame, 3)])
def test_covariates_preserve_nulls_and_time_zone(wrap):
    times = pd.to_datetime(["2020-01-31 23:30", None, "2020-07-01 00:30"])
    frame = pd.DataFrame(
        {
            "x": [1.0, 2, 4],
            "w": pd.array([1, None, 3], "Int64"),
            "time": times.tz_localize("America/Lima"),
            "site": pd.Categorical(["a", None, "b"]),
        }
    )
    dataset = open_dataset(wrap(frame), covariate_names=["w", "time", "site"])
    (block,) = dataset.read_blocks([replace(dataset.partitions[0], inputs=frame)])
    assert dataset.schema.features.names == ("x",)
    assert_array_equal(block.covariates["w"], [1, np.nan, 3])
    assert block.covariates["time"].tolist() == [frame.time[0], None, frame.time[2]]
    assert block.covariates["time"][0].hour == 23
    assert block.covariates["site"].tolist() == ["a", None, "b"]


def test_transposed_frame(B):
    pca = PCA(2).fit(source(create_frame(B[:30]).T, samples=1))
    assert_fits(pca, B[:30])
    assert pca.feature_names_in_.tolist() == ["x0", "x1", "x2", "x3", "x4"]


def test_dict_of_masked_arrays_has_missing_values():
    data = {"a": np.ma.masked_equal([1.0, -9], -9), "b": np.ma.masked_equal([3, 4], 3)}
    (block,) = open_dataset(data).read_blocks()
    assert_array_equal(block.values, [[1, np.nan], [np.nan, 4]])
    with pytest.raises(ValueError, match="'a' is a single value"):
        PCA().fit(iter([{"a": 1.0, "b": [2.0, 3.0]}]))


class GradientTensor:
    """Converts to NumPy only after `detach`, as a torch tensor with `requires_grad` does."""

    def __init__(self, values, is_detached=False):
        self.values, self.is_detached = values, is_detached
        self.shape, self.dtype = values.shape, values.dtype

    def detach(self):
        return GradientTensor(self.values, is_detached=True)

    def cpu(self):
        return self

    def __array__(self, dtype=None, copy=None):
        if not self.is_detached:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad.")
        return self.values


@pytest.mark.parametrize("wrap", [GradientTensor, lambda rows: list(map(GradientTensor, rows))])
def test_tensors_in_dict_batches_are_detached(B, wrap):
    assert_fits(PCA().fit({"activations": wrap(rows)} for rows in np.split(B, 4)), B)
