import decimal

import numpy as np
import pytest
from conformance import Conformance, as_array
from numpy.testing import assert_allclose, assert_array_equal
from oracle import SHARED, assert_fits, compute_scores, generate_data, needs_shared

from chunkpca import PCA, source, steps
from chunkpca._io.opening import open_dataset

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")


def to_list_array(X):
    return pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])


def to_columns(X):
    return {f"x{index}": column for index, column in enumerate(X.T)}


def write_parquet(path, columns, rows=70):
    pq.write_table(pa.table(columns), path, row_group_size=rows)
    return path


def read_all(data):
    blocks = list(open_dataset(data).read_blocks())
    return np.concatenate([block.values for block in blocks])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("chunkpca._formats.table.BLOCK_BYTES", 2**13)


class TestColumns(Conformance):
    @pytest.fixture
    def stored(self, tmp_path):
        return lambda X: write_parquet(
            tmp_path / "x.parquet", {"name": ["a"] * len(X)} | to_columns(X)
        )


class TestListsInOneRowGroup(Conformance):
    @pytest.fixture
    def stored(self, tmp_path):
        return lambda X: write_parquet(tmp_path / "x.parquet", {"emb": X.tolist()}, len(X))


class TestDirectory(Conformance):
    @pytest.fixture
    def stored(self, tmp_path):
        def store(X):
            (directory := tmp_path / "parts").mkdir()
            for number, rows in enumerate(np.split(X, [5, 5, 100, 350])):
                write_parquet(
                    directory / f"part-{number * 4}.parquet", {"emb": to_list_array(rows)}
                )
            return directory

        return store


def test_ids_pass_through_unchanged(tmp_path, B):
    ids = [None if row == 7 else 2**60 + row for row in range(len(B))]
    tags = [row.to_bytes(2) for row in range(len(B))]
    path = write_parquet(tmp_path / "x.parquet", {"id": ids, "tag": tags, "emb": to_list_array(B)})
    data, out = source(path, keep=["id", "tag"]), tmp_path / "scores.parquet"
    pca = PCA(2).fit(data)
    for frame in (pca.transform(data), pca.transform(data, out=out)):
        result = frame.compute()
        assert result.dtypes.to_dict() == frame.dtypes.to_dict()
        assert pa.array(result["id"]).to_pylist() == ids
        assert result["tag"].tolist() == tags
        assert_allclose(result[["pca0", "pca1"]], compute_scores(B, 2), atol=1e-9)
    assert pq.read_table(out)["id"].to_pylist() == ids
    assert_allclose(as_array(pca.inverse_transform(out)), pca.reconstruct(B), atol=1e-9)


def test_scalars_beside_list_column_are_excluded(tmp_path, B):
    path = write_parquet(tmp_path / "x.parquet", {"id": np.arange(len(B)), "emb": to_list_array(B)})
    assert open_dataset(path).schema.excluded_columns == {"id": "beside a list column"}
    both = PCA().fit(source(path, columns=["emb", "id"]))
    assert both.feature_names_in_[[0, -1]].tolist() == ["emb_0", "id"]
    assert_fits(both, np.c_[B, np.arange(len(B))])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_narrow_float_dtype_is_preserved(tmp_path, dtype):
    X = generate_data().astype(dtype)
    path = write_parquet(tmp_path / "x.parquet", {"emb": to_list_array(X)})
    assert read_all(path).dtype == dtype
    assert_fits(pca := PCA(3).fit(path), X, rtol=1e-5)
    assert pca.transform(path).dtype == "f4"


def test_nulls_booleans_and_decimals(tmp_path):
    columns = {"a": [1, None], "b": [None, True], "c": [decimal.Decimal("0.07"), None]}
    expected = [[1, np.nan, 0.07], [np.nan, 1, np.nan]]
    assert_array_equal(read_all(write_parquet(tmp_path / "x.parquet", columns)), expected)


@pytest.mark.parametrize(
    ("irregular_list", "message"), [(None, "null"), ([1.0], "1 values"), ([], "0 values")]
)
@pytest.mark.parametrize("row", [0, 1234])
def test_irregular_list_error_names_file_and_row(tmp_path, B, irregular_list, message, row):
    rows = B.tolist()
    rows[row] = irregular_list
    if irregular_list and not row:  # The first list sets the length.
        row, message = 1, "5 values"
    with pytest.raises(ValueError, match=rf"x\.parquet: row {row} .*{message}"):
        PCA().fit(write_parquet(tmp_path / "x.parquet", {"emb": rows}))


@pytest.mark.parametrize(
    "later", [{"a": [1.0]}, {"a": [1.0], "b": ["2"]}, {"a": [1.0], "b": [2.0], "c": [3]}]
)
def test_column_mismatch_error_names_file(tmp_path, later):
    write_parquet(tmp_path / "1.parquet", {"a": [1.0, 2], "b": [2.0, 5]})
    write_parquet(tmp_path / "2.parquet", later)
    with pytest.raises(ValueError, match=r"2\.parquet.*'[bc]'"):
        PCA().fit(tmp_path)


@pytest.mark.parametrize("width", [4, 6])
@pytest.mark.parametrize("columns", [None, "emb"])
def test_list_length_mismatch_error_names_file(tmp_path, width, columns):
    write_parquet(tmp_path / "1.parquet", {"emb": to_list_array(generate_data(9, 5))})
    write_parquet(tmp_path / "2.parquet", {"emb": to_list_array(generate_data(9, width))})
    with pytest.raises(ValueError, match=r"2\.parquet.*emb"):
        PCA().fit(source(tmp_path, columns=columns))


def test_passthrough_type_mismatch_error_names_file(tmp_path):
    write_parquet(tmp_path / "1.parquet", {"id": [1, 2], "a": [2.0, 5]})
    write_parquet(tmp_path / "2.parquet", {"id": ["007"], "a": [3.0]})
    with pytest.raises(ValueError, match=r"2\.parquet has 'id' as string"):
        PCA().fit_transform(source(tmp_path, keep="id"))


def test_transform_matches_by_name(tmp_path, B):
    pca = PCA(2).fit(write_parquet(tmp_path / "x.parquet", to_columns(B)))
    shuffled = {"more": B[:, 0]} | dict(reversed(to_columns(B).items()))
    paths = [write_parquet(tmp_path / f"{name}.parquet", shuffled) for name in "yz"]
    assert_allclose(as_array(pca.transform(paths))[len(B) :], compute_scores(B, 2), atol=1e-9)


def test_stored_index_is_excluded(tmp_path, B):
    frame = pd.DataFrame(to_columns(B), pd.Index(np.arange(len(B)) ** 2, name="key"))
    frame.to_parquet(tmp_path / "x.parquet")
    assert_fits(PCA().fit(tmp_path / "x.parquet"), B)


def test_damaged_file_error_names_path(tmp_path, B):
    path = write_parquet(tmp_path / "x.parquet", to_columns(B))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"x\.parquet is damaged"):
        PCA().fit(path)


def test_large_row_group_is_read_in_blocks(tmp_path, B):
    dataset = open_dataset(write_parquet(tmp_path / "x.parquet", {"emb": to_list_array(B)}, len(B)))
    assert dataset.block_rows < len(B)
    assert max(block.values.nbytes for block in dataset.read_blocks()) <= 2**13


EXPECTED_ERRORS = {
    "datapage_v2.snappy": "row 1 has no list",
    "list_columns": "row 1 has a list of 2 values",
    "null_list": "no column of numbers",
    "nulls.snappy": "no column of numbers",
    "old_list_structure": "flat lists of numbers",
    "repeated_primitive_no_list": "Choose the features with `columns`",
}


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("parquet/*.parquet")), ids=lambda p: p.stem)
def test_files_from_other_writers(path):
    if path.stem in EXPECTED_ERRORS:
        with pytest.raises(ValueError, match=EXPECTED_ERRORS[path.stem]):
            read_all(path)
        return
    table = pq.read_table(path)
    numeric = ("int", "uint", "float", "double", "halffloat", "bool", "decimal")
    columns = [item.to_pylist() for item in table.columns if str(item.type).startswith(numeric)]
    data = source(path, columns="value") if table.column_names == ["value"] else path  # 1, 2, ...
    assert_array_equal(read_all(data), np.array(columns, float).T)


@pytest.mark.parametrize("empty", [0, 1])
def test_empty_file_is_skipped(tmp_path, B, empty):
    table = pa.table({"id": np.arange(len(B)), "emb": B.tolist()})
    write_parquet(tmp_path / f"{empty}.parquet", table[:0])
    write_parquet(tmp_path / f"{1 - empty}.parquet", table)
    assert_fits(PCA().fit(tmp_path), B)


def test_two_list_columns_require_columns_option(tmp_path, B):
    path = write_parquet(
        tmp_path / "x.parquet", {"input_ids": [[1, 2]] * len(B), "emb": to_list_array(B)}
    )
    with pytest.raises(ValueError, match=r"'input_ids', 'emb'.*`columns`"):
        PCA().fit(path)
    pca = PCA(2).fit(source(path, columns="emb"))
    assert_allclose(as_array(pca.transform(path)), compute_scores(B, 2), atol=1e-9)


@pytest.mark.parametrize("emb", [[[1.0, 2.0]], {"type": 1, "values": [1.0, 2.0]}, []])
def test_unusable_list_column_raises(tmp_path, emb):
    column = pa.array([emb] * 3, None if emb else pa.list_(pa.float32()))
    path = write_parquet(tmp_path / "x.parquet", {"id": [1, 2, 4], "emb": column})
    with pytest.raises(ValueError, match=r"'emb'.*`exclude`"):
        PCA().fit(path)
    assert PCA().fit(source(path, exclude="emb")).feature_names_in_ == ["id"]


def test_frame_and_file_have_same_features(tmp_path, python):
    frame = pd.DataFrame(
        {
            "x": [1.0, 2, 4],
            "count": pd.array([1, None, 3], "Int8"),
            "month": pd.period_range("2020-01", periods=3, freq="M"),
            "span": pd.to_timedelta([1, 2, 3], "D"),
            "class": pd.Categorical([7, 8, 7]),
            "bin": pd.interval_range(0, 3),
        },
        pd.Index([5, 9, 6], name="key"),
    )
    frame.to_parquet(path := tmp_path / "x.parquet")
    for data in (frame, path):
        dataset = open_dataset(data, covariate_names=["month", "class", "key"])
        (block,) = dataset.read_blocks()
        assert_array_equal(
            block.covariates["month"], np.arange("2020-01", "2020-04", dtype="M8[M]")
        )
        assert [block.covariates[name].tolist() for name in ("class", "key")] == [
            [7, 8, 7],
            [5, 9, 6],
        ]
        assert open_dataset(data).schema.features.names == ("x", "count")
    # Arrow shows periods in another way where pandas has not been imported.
    script = """if True:
        from chunkpca._io.opening import open_dataset
        print(open_dataset("x.parquet").schema.features.names)
        dataset = open_dataset("x.parquet", covariate_names=["month"])
        print(next(dataset.read_blocks()).covariates["month"][1])
    """
    assert python("-c", script).startswith("('x', 'count')\n2020-02-01")


@pytest.mark.parametrize("labels", [[2023, 2024], ["a b", "c/d"]])
def test_hive_partition_columns(B, tmp_path, labels):
    group = np.repeat(labels, len(B) // 2)
    table = pa.table({f"x{index}": x for index, x in enumerate(B.T)} | {"group": group})
    pq.write_to_dataset(table, tmp_path / "t", partition_cols=["group"])
    PCA(2).fit_transform(source(tmp_path / "t", keep="group"), out=tmp_path / "s.parquet")
    assert pq.read_table(tmp_path / "s.parquet")["group"].to_pylist() == group.tolist()
    residuals = np.vstack([half - half.mean(axis=0) for half in np.split(B, 2)])
    actual = PCA(prepare=[steps.RegressOut(groups="group")]).fit(tmp_path / "t")
    assert_allclose(actual.explained_variance_, np.linalg.eigvalsh(np.cov(residuals.T))[::-1])


@pytest.mark.parametrize("labels", [["1", "X"], ["01", "1", "X"], ["north", None], [3, None]])
def test_partition_column_has_one_type_for_the_dataset(B, tmp_path, labels):
    table = pa.table(to_columns(B[:60]) | {"key": labels * (60 // len(labels))})
    pq.write_to_dataset(table, tmp_path / "t", partition_cols=["key"])
    PCA(2).fit_transform(source(tmp_path / "t", keep="key"), out=tmp_path / "s.parquet")
    actual = pq.read_table(tmp_path / "s.parquet")["key"]
    assert actual.sort().to_pylist() == table["key"].sort().to_pylist()


def test_permuted_tensor_is_rejected(tmp_path):
    tensors = generate_data(50, 6).reshape(50, 2, 3)
    column_major = np.ascontiguousarray(tensors.transpose(0, 2, 1)).transpose(0, 2, 1)
    row_major_path, permuted_path = (
        write_parquet(
            tmp_path / f"{index}.parquet", {"t": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}
        )
        for index, x in enumerate([tensors, column_major])
    )
    assert_fits(pca := PCA().fit(row_major_path), tensors.reshape(50, 6))
    for function in (PCA().fit, pca.transform):
        with pytest.raises(ValueError, match=r"'t' is a tensor with permutation=\[1, 0\]"):
            function(permuted_path)


@pytest.mark.parametrize("width", [4, 6])
def test_list_of_another_length_is_not_filled_or_truncated(tmp_path, width):
    pca = PCA(2, missing="mean").fit(
        write_parquet(tmp_path / "x.parquet", {"emb": to_list_array(generate_data(9, 5))})
    )
    with pytest.raises(ValueError, match=f"'emb' have {width} values"):
        pca.transform(
            write_parquet(tmp_path / "y.parquet", {"emb": to_list_array(generate_data(9, width))})
        )


def test_row_numbers_are_found_without_statistics(tmp_path, B):
    table = pa.table(to_columns(B) | {"id": np.arange(len(B))})
    pq.write_table(table, tmp_path / "x.parquet", write_statistics=False, row_group_size=300)
    assert_fits(PCA().fit(tmp_path / "x.parquet"), B)


def test_codec_suffix_is_ignored(tmp_path, B):
    pq.write_table(pa.table(to_columns(B)), path := tmp_path / "x.parquet.gzip", compression="gzip")
    assert_fits(PCA().fit(path), B)
