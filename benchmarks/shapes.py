"""Sparse, wide, and large both ways, all in memory."""

from functools import partial

import dask.array as da
import data
import numpy as np
import peers
from harness import check_error, check_target, compute_error, print_header, print_row, time_calls

from chunkpca import PCA


def compare_with_peers(name, X, k, others, input_data=None):
    """Returns each peer's time over ours."""
    expected = data.compute_reference(f"shapes-{name}", X, k)
    seconds, results = time_calls(
        {"ours": lambda: PCA(k).fit(X if input_data is None else input_data), **others},
        max_seconds=4,
    )
    pca = results["ours"]
    max_error = check_error(pca.explained_variance_, expected, X.dtype)
    print_row(
        name,
        f"chunkpca ({pca.solver_}, passes: {pca.n_passes_})",
        seconds["ours"],
        "",
        f"{max_error:.0e}",
    )
    ratios = {peer: seconds[peer] / seconds["ours"] for peer in others}
    for peer, ratio in ratios.items():
        print_row(
            "",
            peer,
            seconds[peer],
            f"{ratio:.1f}x",
            f"{compute_error(results[peer], expected):.0e}",
        )
    return ratios


def run_sparse():
    densities = np.minimum(np.random.default_rng(0).lognormal(-3.4, 1.3, 2000), 0.95)
    X = data.generate_sparse_matrix(200_000, 2000, densities)
    x = da.from_array(X, (20_000, -1), asarray=False).persist()
    # Both compile a kernel on first use.
    PCA(2).fit(x[:5000]), peers.prepare_scanpy_fit(x[:5000], 2)()
    others = {"scanpy": peers.limit_blas_threads(peers.prepare_scanpy_fit(x, 50))}
    return compare_with_peers(
        f"Sparse 200,000 x 2,000, uneven, {densities.mean():.0%} full, k = 50",
        X,
        50,
        others,
        input_data=x,
    )


def run_wide():
    X = data.generate_matrix(1500, 150_000, "f4")
    others = {"scikit-learn, randomized": partial(peers.fit_scikit_learn, X, 20, "randomized")}
    return compare_with_peers("Wide 1,500 x 150,000 float32, k = 20", X, 20, others)


def run_large_square():
    ratios = []
    for tail, spectrum in [
        ("steep", data.make_power_law_spectrum),
        ("flat", data.make_spiked_spectrum),
    ]:
        dense = partial(data.generate_matrix, 15_000, 14_000, "f4")
        sparse = partial(data.generate_sparse_matrix, 8000, 24_000, 0.05)
        for name, generate, k in [
            ("Dense 15,000 x 14,000", dense, 15),
            ("Sparse 8,000 x 24,000", sparse, 30),
        ]:
            X = generate(spectrum=spectrum)
            PCA(2, solver="krylov").fit(X[:200])  # A kernel is compiled on first use.
            others = {"ARPACK": partial(peers.fit_scikit_learn, X, k, "arpack")}
            ratios.append(
                compare_with_peers(f"{name}, {tail} tail, k = {k}", X, k, others)["ARPACK"]
            )
    return ratios


def run():
    print_header("Other shapes", "Input", "Library", "Seconds", "Ratio", "Worst variance error")
    on_sparse, on_wide, on_both = run_sparse(), run_wide(), run_large_square()
    print()
    check_target("Sparse, over scanpy", on_sparse["scanpy"], minimum=3)
    check_target("Wide, over randomized", on_wide["scikit-learn, randomized"], minimum=1.7)
    check_target("Large both ways, over ARPACK, lowest", min(on_both), minimum=2)
