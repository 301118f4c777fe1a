"""The implementation of each command."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from typing import Any

import click
import numpy as np

from chunkpca._data.options import OPTIONS, ReadOptions, Source
from chunkpca._data.provenance import Provenance
from chunkpca._data.schema import Alignment
from chunkpca._extras import import_optional
from chunkpca._io.detection import buffer_pipes, list_data_files
from chunkpca._io.targets import Target
from chunkpca._math.decomposition import LoadingKind
from chunkpca._model import fitting
from chunkpca._model.export import export_loadings, export_variances
from chunkpca._model.model import Model
from chunkpca._model.moments import Moments, compute_moments
from chunkpca._model.serialization import load_model, save_model
from chunkpca._model.transform import Transformer, open_raw_input
from chunkpca._solvers.settings import PARAMETER_NAMES, parse_settings
from chunkpca._storage.archive import check_archive_target, read_archive_kind
from chunkpca._storage.listing import format_path, is_url, parse_location
from chunkpca._storage.location import Location
from chunkpca._storage.staging import check_disjoint, lock_location
from chunkpca.cli import formatting

_TARGET_OPTIONS = ("vector", "dtype", "compress")


class _Job:
    """Converts the `flags` of a command to the library's objects. An unset flag is None."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        self._flags = {name: value for name, value in flags.items() if value is not None}
        self.overwrite: bool = self._flags.get("overwrite", False)
        self.parameters = self._select_flags(PARAMETER_NAMES)  # those of `PCA`
        if self._flags.get("standardize_sample"):
            self.parameters["standardize"] = "sample"
        if self.parameters.get("feature_weight", "coslat") != "coslat":
            with self.locate(self.parameters["feature_weight"]).open() as file:
                self.parameters["feature_weight"] = np.load(file)
        self.settings = parse_settings(**self.parameters)
        reference_path = self._flags.get("rotate_to")
        self._reference = self.load_model(reference_path) if reference_path else None

    def get_storage_options(self, *paths: str) -> Mapping[str, object] | None:
        """Return --storage-options, which applies to every URL and to no local path."""
        return self._flags.get("storage_options") if any(map(is_url, paths)) else None

    def locate(self, path: str) -> Location:
        return parse_location(path, self.get_storage_options(path))

    def open_inputs(self, paths: Sequence[str]) -> Source | Moments:
        """Return the sum of `paths` if they are moments files, and otherwise their source."""
        if files := self.find_moments_files(paths):
            return _sum_moments(files)
        options = self._select_flags(OPTIONS)
        options["storage_options"] = self.get_storage_options(*paths)
        return Source(buffer_pipes(paths[0] if len(paths) == 1 else list(paths)), **options)

    def find_moments_files(self, paths: Sequence[str]) -> list[Location]:
        """Return the files of `paths` if they include a moments file, or else an empty list."""
        if not any(path.endswith(".npz") for path in paths):
            return []
        options = ReadOptions(list(paths), storage_options=self.get_storage_options(*paths))
        files = list_data_files(options)
        return files if "moments" in map(read_archive_kind, files) else []

    def create_target(self, path: str) -> Target:
        check_disjoint(self.locate(path), self._locate_flag_inputs())
        options = self._select_flags(_TARGET_OPTIONS)
        return Target(path, **options, storage_options=self.get_storage_options(path))

    def load_model(self, path: str) -> Model:
        return load_model(path, self.get_storage_options(path))

    def check_archive(self, path: str, kind: str, inputs: Sequence[Location] = ()) -> None:
        """Raise unless a "model" or "moments" file, by `kind`, may be written to `path`."""
        inputs = [*inputs, *self._locate_flag_inputs()]
        check_archive_target(self.locate(path), kind, self.overwrite, inputs)

    def save_archive(self, content: Model | Moments, path: str) -> None:
        """Save `content`. Without --overwrite, raise if `path` has been created meanwhile."""
        storage_options = self.get_storage_options(path)
        with nullcontext() if self.overwrite else lock_location(self.locate(path)):
            self.check_archive(path, "moments" if isinstance(content, Moments) else "model")
            if isinstance(content, Moments):
                content.save(path, storage_options)
            else:
                save_model(content, path, self._flags["moments"], storage_options)

    def truncate_and_rotate(self, model: Model) -> Model:
        """Apply --truncate, and then --rotate or --rotate-to."""
        if "truncate" in self._flags:
            model = model.truncate(self._flags["truncate"])
        if "rotate" in self._flags or self._reference:
            model = model.rotate(self._flags.get("rotate"), self._reference)
        return model

    def print_text(self, text: str) -> None:
        """Print `text`, except with --json, where stdout has only the JSON object."""
        if not self._flags.get("as_json"):
            click.echo(text)

    def print_json(self, content: Mapping[str, object]) -> None:
        if self._flags.get("as_json"):
            click.echo(formatting.format_json(content))

    @contextmanager
    def configure_runtime(self) -> Iterator[None]:
        """Apply --verbose and --scheduler within the context."""
        with ExitStack() as stack:
            if self._flags["verbose"]:
                logger, handler = logging.getLogger("chunkpca"), logging.StreamHandler()
                stack.callback(logger.setLevel, logger.level)
                stack.callback(logger.removeHandler, handler)
                logger.setLevel(logging.INFO)
                logger.addHandler(handler)
            if address := self._flags.get("scheduler"):
                stack.enter_context(import_optional("distributed", "cluster").Client(address))
            yield

    def _select_flags(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._flags[name] for name in names if name in self._flags}

    def _locate_flag_inputs(self) -> list[Location]:
        paths = self._select_flags(("sample_weight", "feature_weight", "rotate_to")).values()
        return [self.locate(path) for path in paths if path != "coslat"]


def _sum_moments(files: Sequence[Location]) -> Moments:
    if len(set(files)) < len(files):
        raise ValueError("A moments file is listed twice, which would count its rows twice.")
    total = Moments.load(files[0])
    for file in files[1:]:
        moments = Moments.load(file)
        try:
            total += moments
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
    return total


def run_fit(inputs: Sequence[str], model_path: str | None, out: str | None, **flags: Any) -> None:
    """Fit a model. Every output is validated before any data is read."""
    for name in _TARGET_OPTIONS:
        if flags[name] and out is None:
            raise click.UsageError(f"--{name} requires --out.")
    job = _Job(flags)
    data, settings = job.open_inputs(inputs), job.settings
    target = None if out is None else job.create_target(out)
    input_files: Sequence[Location] = ()
    if not isinstance(data, Moments):
        raw = fitting.open_fit_input(data, settings, passthrough=target is not None)
        job.print_text(formatting.format_input(raw.schema))
        input_files = raw.provenance.files
        if target is not None:
            fitting.check_scores_target(raw, flags["sample_weight"], target, job.overwrite)
    elif target is not None or flags["dry_run"]:
        raise click.UsageError("Moments files have no rows, which --out and --dry-run require.")
    if model_path is not None:
        job.check_archive(model_path, "model", input_files)
    if flags["dry_run"]:
        plan = fitting.plan_fit(data, settings)
        job.print_text(str(plan))
        job.print_json(asdict(plan))
        return

    with job.configure_runtime():
        weights, checkpoint = flags["sample_weight"], flags["checkpoint"]
        fitted, scores = fitting.fit_with_scores(data, settings, weights, checkpoint)
        model = job.truncate_and_rotate(fitted)
        job.print_text(formatting.format_model(model, flags["n_effective"]))
        if model_path is not None:
            job.save_archive(model, model_path)
            job.print_text(f"Saved the model to {format_path(model_path)}")
        if out is not None:
            transformer = Transformer(model, settings, target, job.overwrite, reopen=False)
            transformer.transform(data, scores if model is fitted else None)
            job.print_text(f"Wrote the scores to {format_path(out)}")
    job.print_json(formatting.describe_model(model, flags["n_effective"]))


def run_transform(
    model_path: str, inputs: Sequence[str], out: str, result: str, **flags: Any
) -> None:
    """Write the scores, the reconstruction or the outlier statistics, according to `result`."""
    job = _Job(flags)
    model = job.truncate_and_rotate(job.load_model(model_path))
    if flags["min_overlap"] is not None:
        model = model.with_min_overlap(flags["min_overlap"])
    feature_counts: dict[str, int] = {}

    def report_alignment(alignment: Alignment) -> None:
        feature_counts.update(formatting.describe_alignment(alignment))
        job.print_text(formatting.format_alignment(alignment))

    options = (job.settings, job.create_target(out), job.overwrite, flags["missing"])
    transformer = Transformer(model, *options, reopen=False, on_alignment=report_alignment)
    method = {"scores": "transform", "reconstruction": "reconstruct"}.get(result, result)
    with job.configure_runtime():
        getattr(transformer, method)(job.open_inputs(inputs))
    job.print_text(f"Wrote the {result} to {format_path(out)}")
    job.print_json({"result": result, "out": format_path(out), "features": feature_counts})


def run_export(
    model_path: str, loadings: LoadingKind | None, variance: bool, out: str, **flags: Any
) -> None:
    """Write the loadings or the variance table of a model."""
    if variance == (loadings is not None):
        raise click.UsageError("Pass either --loadings KIND or --variance.")
    job = _Job(flags)
    model, target = job.truncate_and_rotate(job.load_model(model_path)), job.create_target(out)
    if loadings is None:
        export_variances(model, target, job.overwrite, flags["n_effective"])
        job.print_text(f"Wrote the variances to {format_path(out)}")
    else:
        export_loadings(model, loadings, target, job.overwrite)
        job.print_text(f"Wrote the {loadings} loadings to {format_path(out)}")


def run_report(inputs: Sequence[str], out: str, **flags: Any) -> None:
    """Fit a model and write its HTML report."""
    from chunkpca.report import write_report

    job = _Job(flags)
    with job.configure_runtime():
        write_report(job.open_inputs(inputs), inputs, job.parameters, out, job.overwrite)
    job.print_text(f"Wrote the report to {format_path(out)}")


def run_info(path: str, n_effective: float | None, **flags: Any) -> None:
    """Describe a model file or a moments file."""
    job = _Job(flags)
    location = job.locate(path)
    if read_archive_kind(location) == "moments":
        moments = Moments.load(location)
        job.print_text(formatting.format_moments(moments))
        job.print_json(formatting.describe_moments(moments))
    else:
        model = job.load_model(path)
        job.print_text(formatting.format_stored_model(model, n_effective))
        job.print_json(formatting.describe_model(model, n_effective))


def run_moments(inputs: Sequence[str], out: str, **flags: Any) -> None:
    """Save the moments of data, or the sum of moments files."""
    job = _Job(flags)
    job.check_archive(out, "moments", job.find_moments_files(inputs))
    data = job.open_inputs(inputs)
    if not isinstance(data, Moments):
        job.print_text(formatting.format_input(fitting.open_fit_input(data, job.settings).schema))
        with job.configure_runtime():
            data = compute_moments(data, job.settings, flags["sample_weight"], flags["checkpoint"])
    job.save_archive(data, out)
    job.print_text(f"{formatting.format_moments(data)}\nSaved the moments to {format_path(out)}")


def run_update(model_path: str, inputs: Sequence[str], **flags: Any) -> None:
    """Add rows or moments to a model file, while holding its lock."""
    job = _Job(flags)
    data, location = job.open_inputs(inputs), job.locate(model_path)
    resources = {name: getattr(job.settings, name) for name in ("memory", "n_jobs", "progress")}
    with lock_location(location):
        # The version check detects writers that do not take the lock.
        with Provenance.from_files(location).check_unchanged():
            model = job.load_model(model_path)
            settings = replace(model.settings, **resources)
            with job.configure_runtime():
                increment = fitting.read_increment(model, data, settings, flags["sample_weight"])
            if not isinstance(data, Moments):
                alignment = open_raw_input(model.pipeline, data).schema.alignment
                assert alignment is not None
                job.print_text(formatting.format_alignment(alignment))
            model = fitting.add_increment(model, increment, settings).model
        save_model(model, model_path, storage_options=job.get_storage_options(model_path))
    job.print_text(formatting.format_model(model))
    job.print_text(
        f"Updated {format_path(model_path)}. Earlier scores are not comparable to new ones."
    )
