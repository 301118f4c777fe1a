"""The number of components, the spectrum and the steps, varied; and then shapes drawn at random."""

import time
from functools import partial

import data
import numpy as np
import peers
import zarr
from cluster import start_cluster
from harness import (
    check_error,
    check_target,
    compute_geometric_mean,
    print_header,
    print_row,
    run_cli,
    run_python,
    time_calls,
)
from sklearn import decomposition, preprocessing

from chunkpca import PCA, steps

# For tall data. Above 1,000 features, scikit-learn would choose a slower solver by itself.
BEST = "covariance_eigh"
SPECTRA = {"power law": data.make_power_law_spectrum, "spikes": data.make_spiked_spectrum}
# Each step, as a list, as a flag, and as scikit-learn would do it in memory.
STEPS = {
    "none": ([], [], lambda X: X),
    "Normalize": ([steps.Normalize()], ["--prepare", "normalize"], preprocessing.normalize),
    "Scale(3)": (
        [steps.Scale(3)],
        ["--prepare", "scale:3"],
        lambda X: np.clip(preprocessing.StandardScaler(copy=False).fit_transform(X), -3, 3, out=X),
    ),
}
PEER_SCRIPT = """
import sys, numpy as np, zarr
from sklearn import decomposition, preprocessing
X = zarr.open_array(sys.argv[1])[...]
X = preprocessing.normalize(X) if sys.argv[2] == "Normalize" else X
if sys.argv[2] == "Scale(3)":
    X = np.clip(preprocessing.StandardScaler(copy=False).fit_transform(X), -3, 3, out=X)
decomposition.PCA(eval(sys.argv[3])).fit(X)
"""


def get_component_counts(d):
    return {"16": 16, "d / 3": d // 3, "0.95": 0.95, "all": None}


def run_in_memory():
    print_header(
        "float32 in memory: scikit-learn's time over ours",
        "Shape",
        "Spectrum",
        *get_component_counts(0),
    )
    ratios = []
    for n, d in [(400_000, 128), (200_000, 384), (100_000, 1024)]:
        for name, spectrum in SPECTRA.items():
            X, cells = data.generate_matrix(n, d, "f4", seed=2, spectrum=spectrum), []
            expected = data.compute_reference(f"spectra-{name}", X, d)
            for k in get_component_counts(d).values():
                calls = {
                    "ours": partial(PCA(k).fit, X),
                    "peer": partial(peers.fit_scikit_learn, X, k, BEST),
                }
                seconds, results = time_calls(calls)
                check_error(results["ours"].explained_variance_, expected, "f4")
                cells.append(seconds["peer"] / seconds["ours"])
            print_row(f"{n:,} x {d}", name, *(f"{item:.2f}x" for item in cells))
            ratios += cells[:3]
    print()
    check_target(
        "Up to 95% of the variance, geometric mean", compute_geometric_mean(ratios), minimum=1.2
    )
    check_target("Up to 95% of the variance, lowest", min(ratios), minimum=1)


def run_interfaces():
    n, d = 300_000, 320
    title = f"{n:,} x {d} float32 from zarr: the time of zarr and scikit-learn over ours"
    print_header(title, "Spectrum", "k", "Steps", "Python", "Cluster", "Command line")
    # Each count, spectrum and step occurs, but not in every combination.
    cases = [
        ("power law", "16", "none"),
        ("spikes", "d / 3", "Normalize"),
        ("power law", "0.95", "Scale(3)"),
        ("spikes", "all", "none"),
    ]
    lines = []
    for name, count, step in cases:
        X = data.generate_matrix(n, d, "f4", seed=3, spectrum=SPECTRA[name])
        path, k, (prepare, flags, preprocess) = (
            data.write_store(f"spectra-{name}", X),
            get_component_counts(d)[count],
            STEPS[step],
        )
        our_call = partial(PCA(k, prepare=prepare).fit, path)

        def fit_peer(path=path, k=k, preprocess=preprocess):
            return decomposition.PCA(k).fit(preprocess(zarr.open_array(path)[...]))

        seconds, results = time_calls({"ours": our_call, "peer": fit_peer})
        actual = (results[item].explained_variance_[:10] for item in ("ours", "peer"))
        np.testing.assert_allclose(*actual, rtol=1e-2)
        our_seconds = min(
            run_cli("fit", path, *(["-k", k] if k else []), *flags)[0] for _ in range(2)
        )
        peer_seconds = min(run_python("-c", PEER_SCRIPT, path, step, k)[0] for _ in range(2))
        lines.append((name, count, step, our_call, seconds, peer_seconds / our_seconds))
    with start_cluster(2):
        for *case, our_call, seconds, by_command in lines:
            on_cluster = time_calls({"ours": our_call})[0]["ours"]
            ratios = (seconds["peer"] / seconds["ours"], seconds["peer"] / on_cluster, by_command)
            print_row(*case, *(f"{item:.1f}x" for item in ratios))


def run_random_shapes(count=16):
    """New shapes on each run, so that nothing can be tuned to them."""
    random = np.random.default_rng(seed := int(time.time()))
    columns = [
        "Shape",
        "Spectrum",
        "k",
        "Solver, passes",
        "chunkpca, s",
        "scikit-learn, s",
        "Ratio",
    ]
    print_header(f"Shapes drawn with the seed {seed}, in memory", *columns)
    ratios = []
    for _ in range(count):
        d = int(np.exp(random.uniform(np.log(16), np.log(1500))))
        n = max(int(np.exp(random.uniform(np.log(5e6), np.log(8e7)))) // d, 2 * d)
        name, dtype = random.choice(list(SPECTRA)), random.choice(["f4", "f8"])
        k = [*get_component_counts(d).values()][random.integers(4)]
        X = data.generate_matrix(n, d, dtype, seed=seed, spectrum=SPECTRA[name])
        calls = {
            "ours": partial(PCA(k).fit, X),
            "peer": partial(peers.fit_scikit_learn, X, k, BEST),
        }
        seconds, results = time_calls(calls)
        pca, ratio = results["ours"], seconds["peer"] / seconds["ours"]
        np.testing.assert_allclose(pca.explained_variance_[:3], results["peer"][:3], rtol=1e-2)
        used = f"{pca.solver_}, {pca.n_passes_}"
        print_row(f"{n:,} x {d} {X.dtype}", name, k, used, *seconds.values(), f"{ratio:.2f}x")
        ratios += [ratio] * (seconds["ours"] > 0.05)
    print()
    check_target("Calls over 50 ms, lowest", min(ratios), minimum=1)


def run():
    run_in_memory()
    run_interfaces()
    run_random_shapes()
