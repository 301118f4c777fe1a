import bz2
import csv
import gzip
import lzma
import zipfile

import numpy as np
import pytest
from conformance import Conformance
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_fits, compute_scores, generate_data

from chunkpca import PCA, source
from chunkpca._io.opening import open_dataset

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")
pytest.importorskip("chardet")

X = np.c_[(generate_data(40, 2) * 700).round(2), np.arange(40) ** 2 % 17]
NAMES = ("Größe", "b", "c")


def format_csv(delimiter=",", number="{:.2f}".format, header=True, end="\n"):
    rows = [["name", *NAMES]] * header
    rows += [[f"né {index}", number(a), number(b), f"{c:.0f}"] for index, (a, b, c) in enumerate(X)]
    return "".join(delimiter.join(row) + end for row in rows)


def format_german(value):
    return f"{value:,.2f}".translate(str.maketrans(".,", ",."))


def insert_line(number, line, original=None):
    lines = (original or format_csv()).splitlines(keepends=True)
    return "".join([*lines[: number - 1], line + "\n", *lines[number - 1 :]])


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="x.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture(params=[2**22, 300], ids=["one chunk", "many chunks"])
def read(request, save_file, monkeypatch):
    """Return a function that reads a file. With many chunks, the sample is only part of it."""
    monkeypatch.setattr("chunkpca._formats.csv.reader._MIN_CHUNK_BYTES", request.param)
    monkeypatch.setattr("chunkpca._formats.csv.reader._MAX_CHUNK_BYTES", request.param)
    monkeypatch.setattr("chunkpca._formats.csv.reader._SAMPLE_BYTES", request.param)

    def read_values(content, name="x.csv", **options):
        dataset = open_dataset(source(save_file(content, name), **options))
        return np.concatenate([block.values for block in dataset.read_blocks()])

    return read_values


class TestCsv(Conformance):
    @pytest.fixture
    def stored(self, tmp_path, monkeypatch):
        monkeypatch.setattr("chunkpca._formats.csv.reader._MIN_CHUNK_BYTES", 2**14)

        def store(X):
            pd.DataFrame(X).add_prefix("x").to_csv(tmp_path / "x.csv")
            return tmp_path / "x.csv"

        return store


DIALECT_VARIANTS = {
    "clean": format_csv(),
    "semicolons": format_csv(";"),
    "tabs": format_csv("\t"),
    "decimal commas": format_csv(";", lambda value: f"{value:.2f}".replace(".", ",")),
    "quoted decimal commas": format_csv(",", lambda value: f'"{value:.2f}"'.replace(".", ",")),
    "thousands": format_csv(",", '"{:,.2f}"'.format),
    "German thousands": format_csv(";", format_german),
    "spaced thousands": format_csv(";", lambda value: format_german(value).replace(".", "\u202f")),
    "minus signs": format_csv().replace("-", "\u2212"),
    "byte-order mark": format_csv().encode("utf-8-sig"),
    "Windows": format_csv(";", end="\r\n").encode("cp1252"),
    "UTF-16": format_csv("\t", end="\r\n").encode("utf-16"),
    "carriage returns": format_csv(end="\r"),
    "mixed line ends": format_csv(end="\r") + "\n",
    "title": "Survey, 2024\n\n" + format_csv(),
    "padded title": "Survey;;;\nYear;2024;;\n;;;\n" + format_csv(";"),
    "comments": "# one\n# two, three, four, five, six\n" + format_csv(),
    "sep line": "sep=;\n" + format_csv(";"),
    "empty rows": insert_line(9, ",,,", insert_line(2, "")) + "\n \n,,,\n",
    "empty columns": format_csv(",,"),
    "trailing separators": format_csv(end=",\n"),
    "trailing separators below the header": format_csv(end=",\n").replace(",\n", "\n", 1),
    "padded": format_csv(" , "),
    "quoted": format_csv(", ", '"{:.2f}"'.format),
    "no last line end": format_csv().rstrip(),
    "line ends in text": format_csv().replace("né 7,", '"a\n1,2,3,4",'),
    "inches": format_csv().replace("né 7", '7" disk'),
    "R row names": format_csv().removeprefix("name,"),
}


@pytest.mark.parametrize("variant", DIALECT_VARIANTS)
def test_dialect_variant_equals_plain_csv(read, save_file, variant):
    assert_array_equal(read(DIALECT_VARIANTS[variant]), X)
    assert open_dataset(save_file(DIALECT_VARIANTS[variant])).schema.features.names == NAMES


@pytest.mark.parametrize(
    "content", [format_csv(header=False), format_csv(";", format_german, header=False)]
)
def test_file_without_header_has_no_feature_names(read, save_file, content):
    assert_array_equal(read(content), X)
    assert open_dataset(save_file(content)).schema.features.names is None


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,5;2,5\n3,5;4,25\n", [[1.5, 2.5], [3.5, 4.25]]),
        ("1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ("a\n1.234\n2\n", [[1.234], [2]]),
        ("0,1\n1.5,2\n3,4.5\n", [[1.5, 2], [3, 4.5]]),
        (",0,1\n0,1.5,2\n1,3,4.5\n", [[1.5, 2], [3, 4.5]]),
        ("a,b\n#N/A,1\n2,NA\n,3\nNA,NA\n", [[np.nan, 1], [2, np.nan], [np.nan, 3], [np.nan] * 2]),
    ],
)
def test_small_files(read, content, expected):
    assert_array_equal(read(content), expected)


@pytest.mark.parametrize("suffix", [".txt", ".dat", ".data", ".csv"])
@pytest.mark.parametrize(
    "content",
    [
        "  a    b\n1.5   12\n 22  3.5\n",
        "# a b\n1.5 12\n22 3.5\n",
        "a b\n1,5 12\n22,0 3,5\n",
        'a \t b c\n1.5  12\t"one car"\n22  3.5\t"the other"\n',
        '"a" "b"\n"20010601" 1.5 12\n"20010604" 22 3.5\n',
    ],
)
def test_whitespace_delimited_columns(read, save_file, content, suffix):
    assert_array_equal(read(content, f"x{suffix}"), [[1.5, 12], [22, 3.5]])
    assert open_dataset(save_file(content)).schema.features.names == ("a", "b")


@pytest.mark.parametrize(("size", "delimiter"), [("", " "), ("40 3\n", " "), ("", "\t")])
def test_word_vectors(read, save_file, size, delimiter):
    words = ["the", ",", '"', "and", '"We', "7", '"', "it's", ";", "#"] * 4
    rows = ([word, *map(str, row)] for word, row in zip(words, X, strict=True))
    content = size + "".join(delimiter.join(row) + " \n" for row in rows)
    assert_array_equal(read(content, "x.vec"), X)
    dataset = open_dataset(source(save_file(content), keep="0"), read_passthrough=True)
    assert [
        word for block in dataset.read_blocks() for word in block.passthrough["0"].to_pylist()
    ] == words


def join_rows(*rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


COUNTS = np.random.default_rng(0).integers(-300, 900, (20, 3))
CURVES = (generate_data(20, 1) + np.linspace(4, 6, 5)).round(2)
NUMERIC_HEADERS = {
    "years over growth": join_rows(
        range(1980, 1985), *(np.abs(COUNTS[:, :1]) * 9 * 1.1 ** np.arange(5)).astype(int)
    ),
    "maturities over yields": join_rows([1, 2, 3, 5, 7], *CURVES),
    "samples beside a label": join_rows(
        ["gene", 4, 1, 9], *([f"g{index}", *row] for index, row in enumerate(COUNTS))
    ),
    "samples beside calls": join_rows([4, 1, 9, "Call"], *([*row, "Absent"] for row in COUNTS)),
    "samples beside an index": join_rows(
        ["", 4, 1, 9], *([index, *r] for index, r in enumerate(COUNTS))
    ),
}


@pytest.mark.parametrize("variant", NUMERIC_HEADERS)
def test_atypical_numeric_first_row_requires_header_option(save_file, variant):
    path = save_file(NUMERIC_HEADERS[variant])
    with pytest.raises(ValueError, match=r"line 1 could be the names.*header=True"):
        PCA().fit(path)
    assert PCA().fit(source(path, header=True)).n_samples_ == 20


def test_absent_header_is_logged(save_file, caplog):
    assert not open_dataset(save_file(format_csv())).schema.notes
    with caplog.at_level("INFO", "chunkpca"):
        (note,) = open_dataset(save_file(format_csv(header=False))).schema.notes
    assert "x.csv was read without a header" in note
    assert note in caplog.text


def test_missing_values_match_pandas(read, save_file):
    tokens = ["", "NA", "?", "NaN", "null", "#N/A", "1e-3", "-0", "inf"]
    content = format_csv() + join_rows(*(["x", token, 1, token] for token in tokens))
    expected = pd.read_csv(save_file(content), na_values="?", float_precision="round_trip")
    assert_array_equal(read(content), expected.iloc[:, 1:])


@pytest.mark.parametrize("padding", ["", " "], ids=["plain", "padded"])
def test_covariate_types_are_inferred(save_file, padding):
    rows = [
        ["x", "dose", "day", "site", "used", "y"],
        [1, "0,5", "2020-01-31", "007", "TRUE", 2],
        [3, "", "2020-02-01T23:30:00", "north", "false", 4],
        [5, "1.200,5", "", "", "True", 6],
    ]
    content = "".join(f"{padding};".join(map(str, row)) + "\n" for row in rows)
    dataset = open_dataset(save_file(content), covariate_names=["dose", "day", "site", "used"])
    (block,) = dataset.read_blocks()
    assert dataset.schema.features.names == ("x", "y")
    assert_array_equal(block.covariates["dose"].astype(float), [0.5, np.nan, 1200.5])
    assert_array_equal(
        block.covariates["day"], np.array(["2020-01-31", "2020-02-01T23:30", ""], "M8[m]")
    )
    assert block.covariates["site"].tolist() == ["007", "north", None]
    assert block.covariates["used"].tolist() == [1, 0, 1]


def test_invalid_date_error_names_cell(save_file):
    dataset = open_dataset(
        save_file("x,day\n1,2020-01-31\n2,2020-02-31\n"), covariate_names=["day"]
    )
    with pytest.raises(ValueError, match="line 3, column 'day': '2020-02-31' is not a date"):
        list(dataset.read_blocks())


def test_transposed_table(save_file, tmp_path):
    genes = pd.DataFrame(X.T, ["g1", "g2", "g3"], [f"s{index}" for index in range(len(X))])
    data = source(save_file(genes.to_csv()), samples=1)
    pca = PCA(2).fit(data)
    assert_fits(pca, X)
    assert pca.feature_names_in_.tolist() == ["g1", "g2", "g3"]
    shuffled = source(save_file(genes[::-1].to_csv(), "y.csv"), samples=1)
    pca.transform(shuffled, out=tmp_path / "scores.csv")
    written = pd.read_csv(tmp_path / "scores.csv", index_col="sample")
    assert written.index.equals(genes.columns)
    assert_allclose(written, compute_scores(X, 2), atol=1e-9)


def test_transposed_table_validates_size_and_axis(save_file, monkeypatch):
    monkeypatch.setattr("chunkpca._formats.table._MAX_TRANSPOSED_BYTES", 100)
    with pytest.raises(ValueError, match=r"held in memory.*\.npy"):
        PCA().fit(source(save_file(format_csv()), samples=1))
    with pytest.raises(ValueError, match="`samples` is 0 for its rows or 1"):
        PCA().fit(source(save_file(format_csv()), samples="name"))


def test_empty_files_are_skipped(save_file, tmp_path):
    for number, content in enumerate(["", format_csv().splitlines()[0], format_csv(), ""]):
        save_file(content, f"{number}.csv")
    assert_fits(PCA().fit(tmp_path), X)


def test_reading_does_not_import_pandas(save_file, python):
    save_file(format_csv(";", format_german), "slow.csv")
    save_file(format_csv(), "fast.csv")
    script = """if True:
        import sys
        from chunkpca._io.opening import open_dataset
        for name in ["slow.csv", "fast.csv"]:
            list(open_dataset(name).read_blocks())
        print("pandas" in sys.modules)
    """
    assert python("-c", script).strip() == "False"


@pytest.mark.parametrize(("delimiter", "last_value"), [(",", "2.5"), (";", "2,5"), (";", "2.5")])
def test_float_after_integer_sample(read, delimiter, last_value):
    content = "a b\n" + "7 3\n" * 500 + f"{last_value} 1\n"
    assert read(content.replace(" ", delimiter))[-2:].tolist() == [[7, 3], [2.5, 1]]


@pytest.mark.parametrize("suffix", ["gz", "gzip", "bgz", "bz2", "xz", "zst", "lz4", "zip"])
def test_compressed(read, tmp_path, suffix):
    def compress_zip(data):
        with zipfile.ZipFile(tmp_path / "made.zip", "w") as archive:
            archive.writestr("x.csv", data)
        return (tmp_path / "made.zip").read_bytes()

    codec = suffix.replace("zst", "zstd")
    compressors = {
        **dict.fromkeys(["gz", "gzip", "bgz"], gzip.compress),
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zip": compress_zip,
    }
    compressed = compressors.get(suffix, lambda data: pa.compress(data, codec, True))(
        format_csv().encode()
    )
    assert_array_equal(read(compressed, f"x.csv.{suffix}"), X)
    with pytest.raises(OSError, match=r"x\.csv"):
        read(compressed[:-30], f"x.csv.{suffix}")
    with pytest.raises(OSError, match=r"x\.csv"):
        read(format_csv(), f"x.csv.{suffix}")


@pytest.mark.parametrize("number", [2, 3, 40])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x,1.5,oops,2", "column 'b': 'oops' is not a number"),
        ("x,1.5,5%,2", "'5%' is not a number"),
        ("x,1.5,2", "has 3 fields"),
        ("x,1,5,2.5,2", "has 5 fields"),
        ('"x,1.5,2.5,2', "quote is not closed"),
    ],
)
def test_invalid_line_error_names_line(read, number, line, message):
    with pytest.raises(ValueError, match=rf"x\.csv, line {number}\b.*{message}"):
        read(insert_line(number, line))


@pytest.mark.parametrize(
    ("content", "message", "options", "first_row"),
    [
        ("a;b\n1.234;5\n2.500;7\n", "decimal='.' or thousands='.'", {"thousands": "."}, [1234, 5]),
        ("a;b\n1,234;5\n2,500;7\n", "decimal=',' or thousands=','", {"decimal": ","}, [1.234, 5]),
        ('a,b\n"1,234",5\n6,7\n', "ambiguous", {"thousands": ","}, [1234, 5]),
        ("a;b\n1.234;5,5\n2;7,5\n", "line 2.*ambiguous", {"thousands": "."}, [1234, 5.5]),
        ("1.5,oops\n2.5,4\n3,5\n", "header=True", {"header": True}, [2.5, 4]),
        ("2001,2002,2003\n5,1,2\n3,8,1\n", "header=True", {"header": True}, [5, 1, 2]),
        ("land,2001,2005\nA,5,1\nB,2,7\n", "header=True", {"header": True}, [5, 1]),
        ("Title\n5,1,2\n3,8,1\n4,4,1\n", "skip_rows=1", {"skip_rows": 1}, [5, 1, 2]),
        ("a:b\n1:5\n2:7\n", "`delimiter`", {"delimiter": ":"}, [1, 5]),
        ("a\n1,5\n2,5\n", "`decimal`", {"decimal": ","}, [1.5]),
        ("a,b\n" + "1,\n" * 99_000 + "1,2\n", "line 99002.*`exclude`", {"exclude": "b"}, [1]),
    ],
    ids=range(11),
)
def test_ambiguous_file_error_names_option(save_file, content, message, options, first_row):
    with pytest.raises(ValueError, match=message):
        PCA().fit(save_file(content))
    dataset = open_dataset(source(save_file(content), **options))
    assert next(dataset.read_blocks()).values[0].tolist() == first_row


def test_totals_row_is_rejected(read):
    with pytest.raises(ValueError, match="line 42 holds the totals"):
        read(format_csv() + "Total," + ",".join(f"{total:.2f}" for total in X.sum(0)) + "\n")


def test_explicit_encoding(save_file):
    path = save_file("рост,вес\n1,2\n3,5\n".encode("cp1251"))
    assert open_dataset(source(path, encoding="cp1251")).schema.features.names == ("рост", "вес")


def test_writer_preserves_ids_and_escapes_formulas(tmp_path):
    ids = ["007", "9007199254740993", "-5", "NA", 'a,"b"\nc', "=1+1", "+a", "-a", "@a", "'=a"]
    with (tmp_path / "x.csv").open("w", newline="") as file:
        rows = [[name, *row] for name, row in zip(ids, X.tolist(), strict=False)]
        csv.writer(file).writerows([["=id", *NAMES], *rows])
    data, out = source(tmp_path / "x.csv", keep="=id"), tmp_path / "scores.csv"
    result = PCA(2).fit_transform(data, out=out).compute()
    with out.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=id", "pca0", "pca1"]
    assert [row[0] for row in rows] == ids[:5] + [f"'{name}" for name in ids[5:]]
    assert result["=id"].tolist() == ids
    assert_array_equal([[float(cell) for cell in row[1:]] for row in rows], result.iloc[:, 1:])
    assert_allclose(result.iloc[:, 1:], compute_scores(X[: len(ids)], 2), atol=1e-9)


def test_cli_prints_used_and_excluded_columns(cli, save_file, tmp_path):
    path = save_file("Title\n" + format_csv(";", format_german))
    flags = ["--delimiter", ";", "--decimal", ",", "--skip-rows", 1, "--header"]
    code, output, _ = cli("fit", path, "-k", 2, *flags, "--out", "scores.tsv")
    assert code == 0
    assert "Features: 'Größe', 'b', 'c'" in output
    assert "Left out: 'name' (text)" in output
    assert_allclose(
        np.loadtxt(tmp_path / "scores.tsv", skiprows=1), compute_scores(X, 2), atol=1e-9
    )


def test_serial_dates_are_not_features(save_file):
    path = save_file("Sample_Date,update,date\n45301,45301,3\n45340.5,45340,8\n")
    assert open_dataset(path).schema.features.names == ("update", "date")
    assert PCA().fit(source(path, columns="Sample_Date")).mean_ == [45320.75]
