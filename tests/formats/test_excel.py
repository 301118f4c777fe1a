import datetime

import numpy as np
import pytest
from conformance import Conformance
from numpy.testing import assert_array_equal
from oracle import assert_fits, generate_data

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

openpyxl = pytest.importorskip("openpyxl")
pd = pytest.importorskip("pandas")
pytest.importorskip("python_calamine")

X = generate_data(30, 3).round(4)
TABLE = [["a", "b", "c"], *X.tolist()]


@pytest.fixture
def save_workbook(tmp_path):
    def save(**sheets):
        workbook = openpyxl.Workbook()  # Its first sheet stays empty.
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append([None if cell != cell else cell for cell in row])
        workbook.save(tmp_path / "x.xlsx")
        return tmp_path / "x.xlsx"

    return save


class TestExcel(Conformance):
    @pytest.fixture
    def stored(self, save_workbook, monkeypatch):
        monkeypatch.setattr("chunkpca._formats.excel._BLOCK_CELLS", 1000)
        return lambda X: save_workbook(
            data=[[f"x{index}" for index in range(X.shape[1])], *X.tolist()]
        )


def test_values_match_pandas(save_workbook):
    day = datetime.datetime(2020, 1, 1, 12)
    rows = [
        [None, 7 + index, day + datetime.timedelta(index), *row]
        for index, row in enumerate(X.tolist())
    ]
    rows[3][3:] = [None, "NA", "#DIV/0!"]
    rows[4][3] = 1e-20
    path = save_workbook(
        data=[[], [None, "Survey of 2020"], [], [None, "id", "day", *"abc"], *rows]
    )
    expected = pd.read_excel(path, "data", skiprows=3, engine="openpyxl")
    for options in ({}, {"skip_rows": 3}):
        dataset = open_dataset(
            source(path, keep="id", **options), read_passthrough=True, covariate_names=["day"]
        )
        (block,) = dataset.read_blocks()
        assert_array_equal(block.values, expected[["a", "b", "c"]])
        assert_array_equal(block.covariates["day"], expected["day"])
        assert block.passthrough["id"].to_pylist() == expected["id"].astype(str).tolist()


def test_several_numeric_sheets_require_variable(save_workbook):
    assert_fits(PCA().fit(save_workbook(notes=[["Read me"]], data=TABLE)), X)
    path = save_workbook(old=TABLE[:9], data=TABLE)
    with pytest.raises(ValueError, match=r"several sheets.*'old', 'data'.*`variable`"):
        PCA().fit(path)
    assert_fits(PCA().fit(source(path, variable="data")), X)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[2001, 2002, 2003], *TABLE[1:]], "line 1 could be the names"),
        ([*TABLE, [1, "oops", 2]], "sheet 'data', line 32, column 'b': 'oops'"),
        ([*TABLE, [*np.sum(X, 0), "Total"]], "line 32 holds the totals"),
    ],
)
def test_invalid_rows_raise_as_in_csv(save_workbook, rows, message):
    with pytest.raises(ValueError, match=message):
        PCA().fit(save_workbook(data=rows))


def test_text_cells_with_decimal_commas(save_workbook):
    path = save_workbook(
        data=[TABLE[0], *([a, str(b).replace(".", ","), c] for a, b, c in TABLE[1:])]
    )
    with pytest.raises(ValueError, match="pass `decimal`"):
        PCA().fit(path)
    assert_fits(PCA().fit(source(path, decimal=",")), X)


def test_damaged_file_error_names_path(save_workbook):
    path = save_workbook(data=TABLE)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"x\.xlsx is damaged"):
        PCA().fit(path)
