"""Published results are reproduced to their printed precision."""

import json
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_array_less
from oracle import SHARED, assert_fits, needs_shared

from chunkpca import PCA, source

pd = pytest.importorskip("pandas")
pytest.importorskip("chardet")
pytestmark = needs_shared
TABLES = SHARED / "tables"


def load_published(name):
    text = (SHARED / "published.json").read_text()
    return json.loads(text, parse_float=Decimal)[f"tables/{name}.csv"]


def assert_matches_printed(values, printed, ignore_sign=False):
    printed = np.array(printed)
    tolerance = np.vectorize(lambda number: 0.5 * 10.0 ** number.as_tuple().exponent)(printed)
    expected = printed.astype(float)
    if ignore_sign:
        values = values * np.sign((values * expected).sum(0))
    assert_array_less(np.abs(values - expected), tolerance)


def fit_standardized(name, **options):
    return PCA(standardize="sample").fit(source(TABLES / f"{name}.csv", **options))


@pytest.mark.parametrize("name", ["USArrests", "mtcars", "iris"])
def test_prcomp(name):
    pca = fit_standardized(name)
    assert_matches_printed(pca.explained_variance_**0.5, load_published(name)["sdev_scaled"])
    assert_matches_printed(
        pca.components_.T, load_published(name)["rotation_scaled"], ignore_sign=True
    )


def test_usarrests():
    path, pca, expected = (
        TABLES / "USArrests.csv",
        fit_standardized("USArrests"),
        load_published("USArrests"),
    )
    assert_matches_printed(pca.explained_variance_ratio_, expected["variance_ratio_scaled"])
    first = pca.transform(path).compute()[:6]
    assert_matches_printed(first, expected["scores_scaled_first6"], ignore_sign=True)
    assert_matches_printed(
        PCA().fit(path).singular_values_ / 50**0.5, expected["sdev_unscaled_ddof0"]
    )


def test_iris_unscaled():
    variances = PCA().fit(TABLES / "iris.csv").explained_variance_
    assert_matches_printed(variances, load_published("iris")["eigenvalues_unscaled"])


def test_decathlon():
    variances = fit_standardized("decathlon", exclude=["Rank", "Points"]).explained_variance_
    assert_matches_printed(variances, load_published("decathlon")["eigenvalues_scaled_first10cols"])


def test_wine_with_either_decimal_separator():
    points = fit_standardized("winequality-red", exclude="quality")
    commas = fit_standardized("winequality-red-decimal-comma", exclude=["quality", "Id"])
    expected = load_published("winequality-red")["variance_ratio_scaled_11_features"]
    assert_matches_printed(points.explained_variance_ratio_, expected)
    assert_array_equal(points.components_, commas.components_)


def test_air_quality():
    path = TABLES / "AirQualityUCI.csv"
    frame = pd.read_csv(path, sep=";", decimal=",", na_values=[-200]).iloc[:, 2:15]
    assert_fits(PCA(5, missing="drop").fit(source(path, nodata=-200)), frame.dropna().to_numpy())
