"""Row labels, column names and covariates follow the same rules in every table format."""

from decimal import Decimal

import numpy as np
import pytest
from conformance import as_array
from numpy.testing import assert_allclose
from oracle import assert_fits, compute_scores, generate_data

from chunkpca import PCA, source, steps
from chunkpca._io.opening import open_dataset

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
pq = pytest.importorskip("pyarrow.parquet")
feather = pytest.importorskip("pyarrow.feather")

ROW_COUNT = 60
X = generate_data(ROW_COUNT, 4)
FRAME = pd.DataFrame(X, columns=list("abcd"))
IDENTIFIERS = [f"s{index}" for index in range(ROW_COUNT)]
PERMUTATION = np.random.default_rng(0).permutation(ROW_COUNT)


def write_table(frame, path, index=False):
    if path.suffix == ".csv":
        frame.to_csv(path, index=index)
    elif path.suffix == ".xlsx":
        pytest.importorskip("python_calamine")
        pytest.importorskip("openpyxl")
        frame.to_excel(path, index=index)
    else:
        if frame.columns.is_unique:
            table = pa.Table.from_pandas(frame, preserve_index=None if index else False)
        else:
            table = pa.table([column for _, column in frame.items()], list(frame.columns))
        (pq.write_table if path.suffix == ".parquet" else feather.write_feather)(table, path)
    return path


@pytest.fixture(params=[".csv", ".xlsx", ".parquet", ".feather"])
def save_table(request, tmp_path):
    return lambda frame, name="x", index=False: write_table(
        frame, tmp_path / f"{name}{request.param}", index
    )


@pytest.mark.parametrize("labels", ["text index", "default index", "text column", "both"])
@pytest.mark.parametrize("order", [PERMUTATION, slice(None, None, -1)], ids=["random", "reversed"])
def test_join_rejects_permuted_rows(save_table, labels, order):
    frame = FRAME.set_axis(IDENTIFIERS) if labels == "text index" else FRAME
    has_column, has_index = labels in ("text column", "both"), labels != "text column"
    frame = frame.assign(site="north", id=IDENTIFIERS) if has_column else frame
    left, right = frame.drop(columns=["c", "d"]), frame.drop(columns=["a", "b"])
    permuted = right.iloc[order].reset_index(drop=True) if has_column else right.iloc[order]
    paths = [
        save_table(table, name, has_index) for name, table in [("left", left), ("right", right)]
    ]
    assert_fits(PCA().fit(source(paths, join="features")), X)
    with pytest.raises(ValueError, match="same order"):
        PCA().fit(source([paths[0], save_table(permuted, "permuted", has_index)], join="features"))


@pytest.mark.parametrize("kind", ["pandas", "arrow", "polars", "scan"])
def test_join_compares_identifiers_across_formats(tmp_path, kind):
    polars = pytest.importorskip("polars")
    convert = {
        "pandas": lambda frame: frame.reset_index(drop=True),
        "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
        "polars": polars.from_pandas,
        "scan": lambda frame: polars.from_pandas(frame).lazy(),
    }[kind]
    left = write_table(FRAME[["a", "b"]].set_axis(IDENTIFIERS), tmp_path / "left.csv", index=True)
    right = FRAME[["c", "d"]].assign(id=IDENTIFIERS)
    assert_fits(PCA().fit(source([left, convert(right)], join="features")), X)
    with pytest.raises(ValueError, match="same order"):
        PCA().fit(source([left, convert(right.iloc[PERMUTATION])], join="features"))


def test_join_compares_the_columns_of_transposed_tables(tmp_path):
    frame = FRAME.set_axis(IDENTIFIERS)
    tables = [frame[["a", "b"]], frame[["c", "d"]], frame[["c", "d"]].iloc[PERMUTATION]]
    left, right, permuted = (
        write_table(table.T, tmp_path / f"{index}.csv", True) for index, table in enumerate(tables)
    )
    assert_fits(PCA().fit(source([left, right], join="features", samples=1)), X)
    with pytest.raises(ValueError, match="another order"):
        PCA().fit(source([left, permuted], join="features", samples=1))


def test_join_accepts_unrelated_label_columns(save_table):
    left = save_table(FRAME[["a", "b"]].assign(id=IDENTIFIERS), "left")
    notes = FRAME[["c", "d"]].assign(note=[f"note {index}" for index in PERMUTATION])
    for right in (save_table(notes, "notes"), save_table(FRAME[["c", "d"]], "right", index=True)):
        assert_fits(PCA().fit(source([left, right], join="features")), X)


@pytest.mark.parametrize("start", [0, 1, 1.0])
def test_row_numbers_are_an_index_unless_selected(save_table, start):
    numbers = np.arange(ROW_COUNT) + start
    path = save_table(FRAME.assign(number=numbers))
    assert open_dataset(path).schema.excluded_columns == {"number": "the row number"}
    assert_fits(PCA().fit(path), X)
    pca = PCA(2).fit(source(path, columns=["a", "number"]))
    assert_allclose(
        as_array(pca.transform(path)), compute_scores(np.c_[X[:, 0], numbers], 2), atol=1e-9
    )


def test_row_numbers_of_a_frame_are_a_feature():
    numbers = np.arange(ROW_COUNT)
    assert_fits(PCA().fit(FRAME.assign(number=numbers)), np.c_[X, numbers])


def test_partial_row_counter_is_a_feature(save_table, monkeypatch):
    monkeypatch.setattr("chunkpca._formats.csv.reader._SAMPLE_BYTES", 100)
    monkeypatch.setattr("chunkpca._formats.csv.reader._READ_BYTES", 100)
    monkeypatch.setattr("chunkpca._formats.excel._SAMPLE_ROWS", 30)
    numbers = np.r_[np.arange(ROW_COUNT - 2), ROW_COUNT - 1, ROW_COUNT - 2]
    assert_fits(PCA().fit(save_table(FRAME.assign(number=numbers))), np.c_[X, numbers])


@pytest.mark.parametrize("header", [True, False])
def test_row_numbers_continue_in_later_files(tmp_path, header):
    frame = FRAME.assign(number=np.arange(ROW_COUNT))
    for start in (0, 30):
        frame[start : start + 30].to_csv(tmp_path / f"{start}.csv", index=False, header=header)
    assert_fits(PCA().fit(source(tmp_path, header=header)), X)


def test_duplicate_column_names_are_distinct_features(save_table):
    frame = FRAME.set_axis(["a", "b", "b", "c"], axis=1)
    pca = PCA(2).fit(path := save_table(frame))
    assert_fits(pca, X)
    wider = save_table(pd.concat([FRAME["d"], frame], axis=1), "wider")
    assert_allclose(as_array(pca.transform(wider)), compute_scores(X, 2), atol=1e-9)
    with pytest.raises(ValueError, match=r"'b'.*duplicates cannot be told apart"):
        pca.transform(save_table(frame.iloc[:, ::-1], "reversed"))
    assert_fits(PCA().fit(source(path, exclude="b")), X[:, [0, 3]])
    assert_fits(PCA().fit(source(path, exclude=[1])), X[:, [0, 2, 3]])


def test_transposed_table_keeps_duplicate_feature_names(save_table):
    frame = FRAME.set_axis(IDENTIFIERS).set_axis(["a", "b", "b", "c"], axis=1).T
    pca = PCA(2).fit(source(save_table(frame, index=True), samples=1))
    assert pca.feature_names_in_.tolist() == ["a", "b", "b", "c"]
    with pytest.raises(ValueError, match="duplicates cannot be told apart"):
        pca.transform(source(save_table(frame[::-1], "reversed", True), samples=1))


def assert_regresses_out(data, groups, name):
    residuals = X - FRAME.groupby(groups).transform("mean").to_numpy()
    assert_fits(PCA(prepare=[steps.RegressOut(groups=name)]).fit(data), residuals)


@pytest.mark.parametrize(
    "labels",
    [
        ["1.1", "1.10", "1.2"],
        ["7", "07", "007"],
        ["1e3", "1000", "10E2"],
        [str(20240101123000001 + index) for index in range(3)],
    ],
)
def test_numeric_group_labels_stay_distinct(save_table, labels):
    groups = np.arange(ROW_COUNT) % 3
    assert_regresses_out(save_table(FRAME.assign(batch=np.array(labels)[groups])), groups, "batch")


def test_large_decimal_group_labels_stay_distinct(tmp_path):
    groups = np.arange(ROW_COUNT) % 3
    frame = FRAME.assign(batch=[Decimal(10**19 + group) for group in groups.tolist()])
    assert_regresses_out(write_table(frame, tmp_path / "x.parquet"), groups, "batch")


def test_padded_numbers_serve_as_slopes_and_weights(tmp_path):
    dose = np.arange(ROW_COUNT) % 7 / 2
    path = write_table(FRAME.assign(dose=[f"{value:.3f}" for value in dose]), tmp_path / "x.csv")
    design = np.c_[np.ones(ROW_COUNT), dose]
    residuals = X - design @ np.linalg.lstsq(design, X)[0]
    assert_fits(PCA(prepare=[steps.RegressOut(linear="dose")]).fit(path), residuals)
    assert_allclose(PCA().fit(source(path, weight="dose")).mean_, np.average(X, 0, dose))


def test_month_of_text_with_utc_offset_is_local(save_table):
    groups = np.arange(ROW_COUNT) % 2
    times = np.array(["2024-01-31T23:30:00-05:00", "2024-02-10T12:00:00-05:00"])[groups]
    assert_regresses_out(save_table(FRAME.assign(time=times)), groups, "time.month")
