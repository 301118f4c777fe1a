"""The commands and their flags. A flag has the name of its option in the library.

This module imports nothing heavy, so that `--help` is fast. `actions` implements the commands.
"""

import json
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import click
from click import Argument, Choice, Context, FloatRange, IntRange, Option, Parameter

_RESULTS = ["scores", "reconstruction", "outliers"]
_LOADING_KINDS = ["unit", "regression", "correlation", "contribution"]


def _parse_scalar(text: str) -> int | float | str:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        return text


def _parse_indices(items: list[str]) -> list[int] | list[str]:
    """Convert `items` to integers, if all of them are."""
    are_integers = all(item.removeprefix("-").isdecimal() for item in items)
    return [int(item) for item in items] if are_integers else items


def _split_items(texts: Sequence[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",")]


def _parse_list(context: Context, option: Parameter, texts: Sequence[str]) -> object:
    items = _split_items(texts)
    if option.name == "variable" and len(items) == 1:
        return items[0]
    return (items if option.name in ("keep", "variable") else _parse_indices(items)) or None


def _parse_count(context: Context, option: Parameter, text: str | None) -> object:
    value = None if text is None else _parse_scalar(text)
    if isinstance(value, str) and value not in ("mle", "parallel"):
        raise click.BadParameter("expected a count, a fraction such as 0.95, mle or parallel.")
    return value


def _parse_json(context: Context, option: Parameter, text: str | None) -> object:
    try:
        return None if text is None else dict(json.loads(text))
    except (ValueError, TypeError):
        # The message omits `text`, which may contain credentials.
        raise click.BadParameter("""expected a JSON object, such as '{"anon": true}'.""") from None


def _parse_steps(context: Context, option: Parameter, texts: Sequence[str]) -> object:
    if any("://" in text for text in texts):  # Splitting a URL would expose its password in errors.
        raise click.BadParameter("expected steps, such as log1p,scale:10, but got a URL.")
    return [_parse_step(item) for item in _split_items(texts)] or None


def _parse_step(text: str) -> object:
    """Parse `name:first:second`. An argument can be `key=value`, empty, or a list `a+b`."""
    from chunkpca import steps

    classes = {name.lower(): getattr(steps, name) for name in steps.__all__ if name != "Map"}
    name, *arguments = text.split(":")
    step_class = classes.get(name.lower().replace("-", "").replace("_", ""))
    if step_class is None:
        raise click.BadParameter(f"{name!r} is not a step. Use one of {', '.join(classes)}.")

    def parse_argument(argument: str) -> object:
        items = argument.split("+")
        if step_class is steps.RegressOut:  # It takes names, even if they look like numbers.
            return items if len(items) > 1 else argument or None
        value = _parse_scalar(argument)
        if not isinstance(value, str):
            return value
        return _parse_indices(items) if len(items) > 1 else argument or None

    positional = [parse_argument(argument) for argument in arguments if "=" not in argument]
    pairs = [argument.split("=", 1) for argument in arguments if "=" in argument]
    try:
        return step_class(*positional, **{key: parse_argument(value) for key, value in pairs})
    except (TypeError, ValueError) as error:
        raise click.BadParameter(f"{text}: {error}".replace(".__init__()", "")) from None


def _create_option(names: str, help: str = "", **attributes: Any) -> Option:
    return Option(names.split(), help=help, **attributes)


def _create_flag(names: str, help: str, default: bool | None = False) -> Option:
    return _create_option(names, help, is_flag=True, default=default)


def _create_list_option(name: str, help: str) -> Option:
    return _create_option(name, help, metavar="A,B", multiple=True, callback=_parse_list)


def _create_choice(name: str, help: str, choices: list[str], **attributes: Any) -> Option:
    return _create_option(name, help, type=Choice(choices), **attributes)


def _create_out_option(help: str) -> Option:
    return _create_option("--out", help, metavar="PATH", required=True)


_INPUTS = Argument(["inputs"], nargs=-1, required=True, metavar="INPUT...")
_MODEL = Argument(["model_path"], metavar="MODEL")
_OVERWRITE = _create_flag("--overwrite", "Replace earlier results.")
_JSON = _create_flag("--json as_json", "Print one JSON object, for scripts.")
_CHECKPOINT = _create_option("--checkpoint", "Save progress here, and resume.", metavar="PATH")
_SAMPLE_WEIGHT = _create_option("--sample-weight", "Row weights: .npy or zarr.", metavar="PATH")
_N_EFFECTIVE = _create_option(
    "--n-effective", "The number of independent rows, for the sampling errors.", type=float
)
_STORAGE_OPTIONS = _create_option(
    "--storage-options", "fsspec options for URLs.", metavar="JSON", callback=_parse_json
)
_MISSING = _create_choice(
    "--missing",
    "For missing values: fail, drop the row, use the feature's mean, or predict the value.",
    ["raise", "drop", "mean", "impute"],
)
_MIN_OVERLAP = _create_option(
    "--min-overlap",
    "The fraction of the model's features that new data must have. The fit's default is 0.5.",
    type=FloatRange(0, 1),
)
_PREPARE = _create_option(
    "--prepare",
    "Steps with their arguments, such as normalize:l1:1e4,mostvariable:2000:dispersion,"
    "log1p,scale:10 or regressout:groups=time.month:linear=time. Write a list as a+b.",
    metavar="STEPS",
    multiple=True,
    callback=_parse_steps,
)
_READ_OPTIONS = [
    _create_list_option("--variable", "The array to read from a container, or several to join."),
    _create_list_option("--columns", "Features to use, by name or index."),
    _create_list_option("--exclude", "Features to exclude."),
    _create_list_option("--keep", "Columns to copy to the result."),
    _create_list_option("--samples", "The axes that are rows."),
    _create_list_option("--features", "The axes that are features."),
    _create_option("--nodata", "The value that marks a missing value.", type=float),
    _create_choice("--join", "The axis to concatenate the inputs along.", ["rows", "features"]),
    _create_option("--weight", "The column or coordinate with row weights.", metavar="NAME"),
    _create_option("--format", "Such as csv. By default, from the suffix.", metavar="NAME"),
    _STORAGE_OPTIONS,
    _create_option("--delimiter", "For text: the field separator. \\t is a tab.", metavar="CHAR"),
    _create_choice("--decimal", "For text: the decimal separator.", [".", ","]),
    _create_option("--thousands", "For text: the thousands separator.", metavar="CHAR"),
    _create_option("--encoding", "For text: such as cp1251 or shift_jis.", metavar="NAME"),
    _create_flag("--header/--no-header", "Whether there are column names.", default=None),
    _create_option("--skip-rows", "The number of lines above the table.", type=IntRange(0)),
]
_FIT_OPTIONS = [
    _create_option(
        "-k --n-components",
        "A count, a fraction of the variance, mle or parallel.",
        metavar="K",
        callback=_parse_count,
    ),
    _PREPARE,
    _create_flag("--center/--no-center", "Subtract the mean (the default).", default=True),
    _create_flag("--standardize", "Use z-scores, with divisor n."),
    _create_flag("--standardize-sample", "Use z-scores, with divisor n - 1."),
    _create_flag("--whiten", "Scale the scores to variance 1."),
    _create_flag("--unit-length", "Scale each row of scores to unit norm."),
    _create_option("--feature-weight", "coslat, or a .npy file.", metavar="coslat|PATH"),
    _MISSING,
    _create_option("--solver", "covariance, gram or krylov. Automatic by default.", metavar="NAME"),
    _create_option("--rtol", "The relative error allowed in each variance.", type=float),
]
_ROTATION_OPTIONS = [
    _create_option("--truncate", "Keep K components.", metavar="K", type=IntRange(0)),
    _create_choice("--rotate", "Rotate, after any truncation.", ["varimax"]),
    _create_option("--rotate-to", "Rotate the scores to match this model's.", metavar="MODEL"),
]
_WRITE_OPTIONS = [
    _OVERWRITE,
    _create_option("--vector", "For Parquet: write one list column.", metavar="NAME"),
    _create_choice("--dtype", "The data type of the result.", ["float16", "float32", "float64"]),
    _create_flag("--compress", "Compress the result."),
]
_EXECUTION_OPTIONS = [
    _create_option("--memory", "The limit on working memory, such as 2GB.", metavar="SIZE"),
    _create_option("--n-jobs", "The number of threads. By default, one per core.", type=int),
    _create_flag("--progress/--no-progress", "By default, only in a terminal.", default=None),
    _create_option("--scheduler", "Run on this dask cluster.", metavar="ADDRESS"),
    _create_flag("-v --verbose", "Log the reason for each pass."),
]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="chunkpca")
def chunkpca() -> None:
    """Exact PCA of data larger than memory."""


def _add_command(name: str, help: str, *parameters: Parameter, module: str = "actions") -> None:
    """Add a command that imports `module` only when it runs, and calls its `run_<name>`."""

    def run_command(**flags: object) -> None:
        resolve_name(f"chunkpca.cli.{module}:run_{name}")(**flags)

    command = click.Command(name, callback=run_command, params=list(parameters), help=help)
    chunkpca.add_command(command)


_add_command(
    "demo",
    "Fit and project a synthetic store, and print the results.",
    _create_option("--rows row_count", type=IntRange(100), default=500_000, show_default=True),
    module="demo",
)
_add_command(
    "fit",
    "Fit a model to data, or to files that `chunkpca moments` wrote.\n\n"
    "An INPUT is a path, a directory, a glob, a URL, or - for standard input.",
    _INPUTS,
    _create_option("--model model_path", "Save the model to this .npz file.", metavar="PATH"),
    _create_flag("--moments/--no-moments", "Without moments, a model cannot be updated.", True),
    _create_option("--out", "Write the scores here. The suffix sets the format.", metavar="PATH"),
    _create_flag("--dry-run", "Show the plan, and read no data."),
    _JSON,
    *_FIT_OPTIONS,
    _MIN_OVERLAP,
    *_ROTATION_OPTIONS,
    _N_EFFECTIVE,
    _SAMPLE_WEIGHT,
    *_READ_OPTIONS,
    *_WRITE_OPTIONS,
    *_EXECUTION_OPTIONS,
    _CHECKPOINT,
)
_add_command(
    "transform",
    "Apply a saved model to data, and report how many of its features the data has.",
    _MODEL,
    _INPUTS,
    _create_out_option("The suffix sets the format."),
    _create_choice("--result", "By default, scores.", _RESULTS, default="scores"),
    _JSON,
    _MISSING,
    _MIN_OVERLAP,
    *_ROTATION_OPTIONS,
    *_READ_OPTIONS,
    *_WRITE_OPTIONS,
    *_EXECUTION_OPTIONS,
)
_add_command(
    "export",
    "Write a model's loadings or variances as a table, a field or an image.",
    _MODEL,
    _create_choice("--loadings", "Write this kind of loadings.", _LOADING_KINDS),
    _create_flag("--variance", "Write the variance table."),
    _create_out_option("The suffix sets the format."),
    *_ROTATION_OPTIONS,
    _N_EFFECTIVE,
    *_WRITE_OPTIONS,
    _STORAGE_OPTIONS,
)
_add_command(
    "report",
    "Write a page with the variances, plots, loadings and extreme rows.\n\n"
    "Without -k, parallel analysis selects the number of components.",
    _INPUTS,
    _create_out_option("The .html file to write."),
    _OVERWRITE,
    *_FIT_OPTIONS,
    *_READ_OPTIONS,
    *_EXECUTION_OPTIONS,
)
_add_command(
    "info",
    "Describe a model file or a moments file.",
    Argument(["path"], metavar="FILE"),
    _JSON,
    _N_EFFECTIVE,
    _STORAGE_OPTIONS,
)
_add_command(
    "moments",
    "Save the count, mean and covariance, for `chunkpca fit` to merge.",
    _INPUTS,
    _create_out_option("The .npz file to write."),
    _OVERWRITE,
    _PREPARE,
    _MISSING,
    _SAMPLE_WEIGHT,
    *_READ_OPTIONS,
    *_EXECUTION_OPTIONS,
    _CHECKPOINT,
)
_add_command(
    "update",
    "Add rows, or moments files, to a saved model, without rereading the old rows.",
    _MODEL,
    _INPUTS,
    _SAMPLE_WEIGHT,
    *_READ_OPTIONS,
    *_EXECUTION_OPTIONS,
)
