"""Fits from zarr on five dense shapes, compared with the peers and the hardware bound."""

from functools import partial

import dask.array as da
import data
import peers
import zarr
from harness import (
    check_error,
    check_target,
    compute_error,
    compute_geometric_mean,
    print_header,
    print_row,
    time_calls,
)

from chunkpca import PCA

K = 16
SHAPES = [
    (4_000_000, 32, "f8"),
    (1_000_000, 256, "f4"),
    (350_000, 768, "f4"),
    (250_000, 512, "f8"),
    (2_500_000, 200, "u2"),
]
PEERS = ["scanpy", "scikit-learn", "dask-ml", "IncrementalPCA"]


def fit_chunkpca(X):
    return PCA(K).fit(X).explained_variance_


def measure(n, d, dtype):
    X = data.generate_matrix(n, d, dtype)
    path, expected = data.write_store("dense", X), data.compute_reference("dense", X, K)
    x = da.from_zarr(path)
    scanpy = peers.prepare_scanpy_fit(x, K)
    seconds, results = time_calls(
        {
            "ours": partial(fit_chunkpca, path),
            "decode": partial(peers.decode_chunks, path),
            "blas": peers.prepare_blas_products(X.shape, "f4" if dtype == "f4" else "f8"),
            "scanpy": peers.limit_blas_threads(scanpy),
            "ours, dask": partial(fit_chunkpca, x),
            "scikit-learn": lambda: peers.fit_scikit_learn(zarr.open_array(path)[...], K),
            "ours, array": partial(fit_chunkpca, X),
            "scikit-learn, array": partial(peers.fit_scikit_learn, X, K),
            "dask-ml": peers.limit_blas_threads(partial(peers.fit_dask_ml, x, K)),
            "IncrementalPCA": lambda: peers.fit_incremental(peers.iter_chunks(path), K),
        },
        rounds=4,
        max_seconds=4,
    )
    errors = {name: compute_error(results[name], expected) for name in PEERS}
    errors["ours"] = max(check_error(results[n], expected, dtype) for n in results if "ours" in n)
    return f"{n:,} x {d} {X.dtype}", seconds, errors


def run():
    print_header("Fit from zarr, seconds", "Shape", "chunkpca", "Fraction of the bound", *PEERS)
    runs = []
    for shape in SHAPES:
        name, s, _ = measured = measure(*shape)
        runs.append(measured)
        s["bound"] = s["decode"] + s["blas"]
        others = (f"{s[peer]:.3g} ({s[peer] / s['ours']:.1f}x)" for peer in PEERS)
        print_row(name, s["ours"], f"{s['bound'] / s['ours']:.0%}", *others)
    max_error = [f"{max(errors[name] for *_, errors in runs):.0e}" for name in ["ours", *PEERS]]
    print_row("Worst variance error", max_error[0], "", *max_error[1:])

    pairs = [("ours, dask", "scanpy"), ("ours, array", "scikit-learn, array")]
    print_header(
        "The same data, seconds", "Shape", "dask array", "scanpy", "NumPy array", "scikit-learn"
    )
    for name, s, _ in runs:
        print_row(
            name, *(cell for a, b in pairs for cell in (s[a], f"{s[b]:.3g} ({s[b] / s[a]:.1f}x)"))
        )

    def ratios(peer, our_seconds="ours"):
        return [s[peer] / s[our_seconds] for _, s, _ in runs]

    print()
    for peer in PEERS:
        print(f"- Over {peer}, geometric mean: {compute_geometric_mean(ratios(peer)):.3g}")
    check_target("Over scanpy, worst shape", min(ratios("scanpy")), minimum=1)
    check_target(
        "Over scikit-learn loading it all, worst shape", min(ratios("scikit-learn")), minimum=1
    )
    check_target(
        "Fraction of the bound, geometric mean",
        compute_geometric_mean(ratios("bound")),
        minimum=0.92,
    )
    check_target(
        "dask array over scanpy", compute_geometric_mean(ratios("scanpy", "ours, dask")), minimum=1
    )
    in_memory = ratios("scikit-learn, array", "ours, array")
    check_target(
        "NumPy array over scikit-learn, geometric mean",
        compute_geometric_mean(in_memory),
        minimum=1.2,
    )
    check_target("NumPy array over scikit-learn, worst shape", min(in_memory), minimum=1)
