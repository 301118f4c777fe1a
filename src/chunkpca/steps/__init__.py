"""Steps that turn the stored data into the matrix to decompose.

Pass a list of them as `PCA(prepare=[...])`. They run in order, after the options of `source` and
before centering. The model stores its steps and their fitted state, so `transform` takes raw data.

Examples
--------
>>> import numpy as np
>>> from chunkpca import PCA, steps
>>> counts = np.random.default_rng(0).poisson(2, (100, 30))
>>> prepare = [steps.Normalize("l1", to=1e4), steps.MostVariable(10), steps.Log1p()]
>>> pca = PCA(3, prepare=prepare).fit(counts)
>>> pca.n_features_in_, pca.components_.shape, pca.transform(counts).shape
(30, (3, 10), (100, 3))
"""

from chunkpca.steps._elementwise import (
    Log1p,
    Map,
    Normalize,
    Patterson,
    PearsonResiduals,
    Scale,
    TfIdf,
)
from chunkpca.steps._regression import RegressOut
from chunkpca.steps._selection import MostVariable, Select

__all__ = [
    "Log1p",
    "Map",
    "MostVariable",
    "Normalize",
    "Patterson",
    "PearsonResiduals",
    "RegressOut",
    "Scale",
    "Select",
    "TfIdf",
]
