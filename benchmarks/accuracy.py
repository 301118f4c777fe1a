"""The worst relative error over all variances, under default settings."""

import dask.array as da
import numpy as np
import peers
from harness import compute_error, print_header, print_row

from chunkpca import PCA

N, D = 200_000, 48
# dtype, largest over smallest singular value, offset
INPUTS = [
    ("f4", 10, 0),
    ("f4", 10, 1e4),
    ("f4", 1e3, 0),
    ("f8", 10, 1e9),
    ("f8", 1e6, 0),
    ("f8", 1e10, 0),
]


def run():
    our_result = ["chunkpca", "Its `error_`", "Passes"]
    others = ["scikit-learn", "scanpy", "dask-ml", "IncrementalPCA"]
    print_header(
        "Worst relative error of 48 variances", "Input", "Spread", "Offset", *our_result, *others
    )
    random = np.random.default_rng(0)
    axes = np.linalg.qr(random.standard_normal((D, D))).Q
    for dtype, spread, offset in INPUTS:
        scales = np.geomspace(1, 1 / spread, D)
        X = ((random.standard_normal((N, D)) * scales) @ axes + offset).astype(dtype)
        centred = X - X.mean(0, dtype="f8")
        expected = np.linalg.svd(centred - centred.mean(0), compute_uv=False) ** 2 / (N - 1)
        x = da.from_array(X, (N // 10, D))
        pca = PCA().fit(X)
        assert compute_error(pca.explained_variance_, expected) <= pca.error_.max()
        actual = [
            peers.fit_scikit_learn(X, D),
            peers.prepare_scanpy_fit(x, D - 1)(),  # scanpy rejects k = d.
            peers.fit_dask_ml(x, D),
            peers.fit_incremental(np.split(X.copy(), 10), D),
        ]
        errors = [compute_error(pca.explained_variance_, expected), pca.error_.max()]
        errors += [compute_error(item, expected) for item in actual]
        formatted = [f"{item:.0e}" for item in errors]
        print_row(
            X.dtype, f"{spread:g}", f"{offset:g}", *formatted[:2], pca.n_passes_, *formatted[2:]
        )
