"""Each operation through each interface and layout, on shapes that the others do not use.

The bound is the time to only decode the chunks plus the time to only run BLAS, on all cores.
"""

from functools import partial

import dask.array as da
import data
import numpy as np
import peers
import zarr
from cluster import start_cluster
from harness import (
    check_error,
    check_target,
    print_header,
    print_row,
    repeat_call,
    run_cli,
    time_calls,
)
from sklearn import decomposition
from zarr.codecs import BloscCodec, TransposeCodec

from chunkpca import PCA, moments

K = 12
HUGE, LARGE, SMALL = (760_000, 352), (250_000, 352), (23_000, 88)
COLUMNS = ["chunkpca, s", "Fraction of the bound", "Fastest peer", "Its seconds", "Ratio"]


def compare_with_peers(name, our_call, others, bound=()):
    """Print a row. Returns our result, and the fastest peer's time over ours."""
    seconds, results = time_calls({"ours": our_call, **others, **dict(enumerate(bound))})
    best, our_seconds = min(others, key=seconds.get), seconds["ours"]
    fraction = (
        f"{sum(seconds[index] for index in range(len(bound))) / our_seconds:.0%}" if bound else ""
    )
    print_row(
        name, our_seconds, fraction, best, seconds[best], f"{seconds[best] / our_seconds:.1f}x"
    )
    return results["ours"], seconds[best] / our_seconds


def create_peer_fits(path):
    # dask is given large chunks of whole rows, whatever is stored.
    array = zarr.open_array(path, mode="r")
    rows = array.chunks[0] * max(data.CHUNK_BYTES // (4 * array.shape[1] * array.chunks[0]), 1)
    x = da.from_zarr(path, chunks=(rows, array.shape[1]))
    return {
        "scanpy": peers.limit_blas_threads(peers.prepare_scanpy_fit(x, K)),
        "scikit-learn": lambda: peers.fit_scikit_learn(zarr.open_array(path)[...], K),
    }


def run_layouts():
    print_header(f"Fit of {HUGE[0]:,} x {HUGE[1]} float32 from zarr", "Layout", *COLUMNS)
    X = data.generate_matrix(*HUGE, "f4", seed=1)
    inner = data.compute_row_chunks(X, 2**20)
    options = {
        "32 MB chunks": {},
        "zarr's default grid": {"chunks": "auto"},
        "64 KB chunks": {"chunks": data.compute_row_chunks(X, 2**16)},
        "1 GB chunks": {"chunks": X.shape},
        "Shards": {"chunks": inner, "shards": (128 * inner[0], inner[1])},
        "Blosc": {"compressors": BloscCodec(cname="lz4", shuffle="shuffle")},
        "Uncompressed": {"compressors": None},
        "Fortran order": {"filters": TransposeCodec(order=(1, 0))},
    }
    for name in [*options, "float16", "uint8"]:
        rows = X if name in options else data.generate_matrix(*LARGE, name, seed=1)
        if name == "float16":
            print_header(f"Fit of {LARGE[0]:,} x {LARGE[1]} from zarr", "Data", *COLUMNS)
        path = data.write_store(f"matrix-{name}", rows, **options.get(name, {}))
        files = data.write_store("matrix-inner", X, chunks=inner) if name == "Shards" else path
        codec = {"Blosc": "blosc", "Uncompressed": None}.get(name, "zstd")
        bound = [
            partial(peers.decode_chunks, files, codec),
            peers.prepare_blas_products(rows.shape, "f4"),
        ]
        pca, _ = compare_with_peers(name, partial(PCA(K).fit, path), create_peer_fits(path), bound)
        check_error(pca.explained_variance_, data.compute_reference("matrix", rows, K), rows.dtype)

    # No peer takes weights or missing values, so they get the plain data.
    X = data.generate_matrix(*LARGE, "f4", seed=1)
    path, weights = data.write_store("matrix-32 MB chunks", X), np.arange(len(X)) % 3
    bound = [partial(peers.decode_chunks, path), peers.prepare_blas_products(X.shape, "f4")]
    pca, _ = compare_with_peers(
        "Weights", lambda: PCA(K).fit(path, sample_weight=weights), create_peer_fits(path), bound
    )
    check_error(
        pca.explained_variance_,
        data.compute_reference("weights", np.repeat(X, weights, 0), K),
        "f4",
    )
    X[::997, 5] = np.nan
    missing_path = data.write_store("matrix-missing", X)
    filled = np.where(np.isnan(X), np.nanmean(X[:, 5], dtype="f8").astype("f4"), X)
    for missing, rows in [("drop", X[~np.isnan(X[:, 5])]), ("mean", filled)]:
        fit = partial(PCA(K, missing=missing).fit, missing_path)
        pca, _ = compare_with_peers(
            f'Missing values, "{missing}"', fit, create_peer_fits(path), bound
        )
        check_error(pca.explained_variance_, data.compute_reference(missing, rows, K), "f4")


def create_reference_formulas(pca):
    """Return the plain NumPy formula of each operation, which also accepts dask arrays."""
    mean, V, variances = (
        np.float32(a) for a in (pca.mean_, pca.components_.T, pca.explained_variance_)
    )

    def compute_outliers(x):
        scores = (x - mean) @ V
        residuals = x - mean - scores @ V.T
        return np.stack([(scores**2 / variances).sum(1), (residuals**2).sum(1)], axis=1)

    return {
        "transform": lambda x: (x - mean) @ V,
        "inverse_transform": lambda scores: scores @ V.T + mean,
        "reconstruct": lambda x: (x - mean) @ V @ V.T + mean,
        "outliers": compute_outliers,
    }


def write_result(method, X):
    return method(X, out=data.create_scratch_path("ours.zarr"))


def run_operations(shape, interface, client=None):
    """Returns the ratio to the peer for each operation."""
    X = data.generate_matrix(*shape, "f4", seed=1)
    expected, pca = data.compute_reference("matrix", X, K), PCA(K).fit(X)
    path = data.write_store("matrix-32 MB chunks", X)
    scores = pca.transform(X)
    score_path = data.write_store(
        "matrix-scores", scores, chunks=(data.compute_row_chunks(X)[0], K)
    )
    in_memory = interface == "NumPy"
    opened = {"NumPy": lambda p: scores if p == score_path else X, "dask": da.from_zarr}.get(
        interface, lambda p: p
    )
    decode = [] if in_memory else [partial(peers.decode_chunks, path)]
    rows, ratios = opened(path), {}

    others = (
        {"scikit-learn": partial(peers.fit_scikit_learn, X, K)}
        if in_memory
        else create_peer_fits(path)
    )
    if client:
        del others["scikit-learn"]
    covariance = (
        {"np.cov": partial(np.cov, X.T)}
        if in_memory
        else {"da.cov": peers.limit_blas_threads(da.cov(da.from_zarr(path).T).compute)}
    )
    for name, fit, peer, dtype in [
        ("fit", lambda: PCA(K).fit(rows), others, "f4"),
        ("partial_fit", lambda: PCA(K).partial_fit(rows), others, "f8"),
        ("moments", lambda: PCA(K).fit(moments(rows)), covariance, "f8"),
    ]:
        bound = [*decode, peers.prepare_blas_products(shape, dtype)]
        actual, ratios[name] = compare_with_peers(
            f"{name}, {interface}", lambda fit=fit: fit().explained_variance_, peer, bound
        )
        check_error(actual, expected, dtype)

    for name, formula in create_reference_formulas(pca).items():
        origin = score_path if name == "inverse_transform" else path
        method, input_data = getattr(pca, name), opened(origin)
        if in_memory:
            our_call, peer = partial(method, input_data), {"NumPy": partial(formula, input_data)}
        else:
            lazy = formula(da.from_zarr(origin))
            our_call = partial(write_result, method, input_data)
            peer = {
                "dask": peers.limit_blas_threads(
                    lambda lazy=lazy: lazy.to_zarr(data.create_scratch_path("peer.zarr"))
                )
            }
        products = 1 if "transform" in name else 2
        bound = [peers.prepare_blas_products((shape[0] * products, shape[1]), "f4", K)]
        bound += [] if in_memory else [partial(peers.decode_chunks, origin)]
        actual, ratios[name] = compare_with_peers(f"{name}, {interface}", our_call, peer, bound)
        expected = formula((scores if origin == score_path else X)[-500:])
        np.testing.assert_allclose(actual[-500:], expected, rtol=1e-3, atol=1e-4)
    return ratios


def run_command_line(shape):
    """Whole processes, imports included."""
    path = data.write_store("matrix-32 MB chunks", data.generate_matrix(*shape, "f4", seed=1))
    model = data.create_scratch_path("model.npz")
    for name, arguments in [
        ("fit", ["fit", path, "-k", K, "--model", model]),
        ("moments", ["moments", path, "--out", data.create_scratch_path("moments.npz")]),
        ("transform", ["transform", model, path, "--out", data.create_scratch_path("ours.zarr")]),
    ]:
        seconds = min(run_cli(*arguments, "--overwrite")[0] for _ in range(2))
        print_row(f"{name}, command line", seconds, "", "", "", "")


def run_small_calls():
    print_header("Small calls", "Call", *COLUMNS)
    X = data.generate_matrix(2000, 50, "f8")
    others = {"scikit-learn": repeat_call(partial(peers.fit_scikit_learn, X, 5), 200)}
    actual, fitting = compare_with_peers(
        "200 fits of 2,000 x 50", repeat_call(lambda: PCA(5).fit(X), 200), others
    )
    check_error(actual.explained_variance_, data.compute_reference("small", X, 5), "f8")

    X = data.generate_matrix(50_000, 768, "f4")
    our_call, peer_result = PCA(64).fit(X), decomposition.PCA(64).fit(X)
    others = {"scikit-learn": repeat_call(partial(peer_result.transform, X[:1]), 2000)}
    _, one_row = compare_with_peers(
        "2,000 projections of one row of 768",
        repeat_call(partial(our_call.transform, X[:1]), 2000),
        others,
    )

    def fit_batches(batches):
        pca = PCA(K)
        for batch in batches:
            pca.partial_fit(batch)
        return pca.explained_variance_

    batching = []
    for d in (48, 352):
        X = data.generate_matrix(10_000, d, "f4")
        batches = np.split(X, 100)
        others = {
            "IncrementalPCA": peers.limit_blas_threads(partial(peers.fit_incremental, batches, K))
        }
        actual, ratio = compare_with_peers(
            f"100 batches of 100 x {d}", partial(fit_batches, batches), others
        )
        check_error(actual, data.compute_reference("batches", X, K), "f8")
        batching.append(ratio)
    return fitting, one_row, min(batching)


def run():
    run_layouts()
    for shape in (SMALL, LARGE):
        print_header(f"Operations on {shape[0]:,} x {shape[1]} float32", "Operation", *COLUMNS)
        ratios = {
            interface: run_operations(shape, interface) for interface in ("NumPy", "path", "dask")
        }
        with start_cluster(2) as client:
            run_operations(shape, "cluster", client)
        run_command_line(shape)
    fitting, one_row, batching = run_small_calls()
    print()
    check_target("Projection from zarr to zarr, over dask", ratios["path"]["transform"], minimum=2)
    check_target("Projecting one row, over scikit-learn", one_row, minimum=1)
    check_target("Fitting 2,000 x 50, over scikit-learn", fitting, minimum=0.5)
    check_target("partial_fit in batches of 100, over IncrementalPCA", batching, minimum=10)
