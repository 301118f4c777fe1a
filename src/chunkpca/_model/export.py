"""Export a model: its variance table, its loadings, and the annotation of an AnnData."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from chunkpca._data.block import Block
from chunkpca._data.coordinates import Coordinate
from chunkpca._data.labels import (
    add_name_coordinate,
    label_feature_values,
    rename_conflicts,
    scatter_to_grid,
)
from chunkpca._data.options import Source
from chunkpca._data.output import OutputSchema, get_default_dims
from chunkpca._data.schema import (
    Axes,
    create_column_axes,
    create_component_axes,
    create_result_axes,
)
from chunkpca._extras import import_optional
from chunkpca._io.alignment import align_schemas
from chunkpca._io.targets import TargetLike, get_writer_class, resolve_target
from chunkpca._math.arrays import FLOAT64, Array
from chunkpca._math.decomposition import Decomposition, LoadingKind, compute_loadings
from chunkpca._model.model import Model
from chunkpca._model.transform import Transformer, open_raw_input

if TYPE_CHECKING:
    import pandas as pd
    from anndata import AnnData

_COLUMN_FORMATS = {
    "variance": "#.6g",
    "ratio": ".2%",
    "cumulative": ".2%",
    "error": ".0e",
    "sampling": ".2%",
}
_MAX_PRINTED_ROWS = 60


class Summary(Mapping[str, Array]):
    """The variance table: a mapping from each column name to one value per component.

    The columns are "variance", "ratio", "cumulative", "error" and "sampling". The last two are the
    relative rounding error and the relative sampling error (North et al., 1982) of the variance.

    Attributes
    ----------
    tied : array of bool, of shape (n_components,)
        Whether the sampling error of a variance overlaps that of the next one. Another sample
        could give any linear combination of two such components. Always False after a rotation.
    """

    def __init__(self, decomposition: Decomposition, n_effective: float | None = None) -> None:
        if n_effective is not None and not n_effective > 0:
            raise ValueError(f"`n_effective` must be positive; got {n_effective!r}.")
        variances, ratios = decomposition.explained_variances.copy(), decomposition.variance_ratios
        sampling = np.full(ratios.size, np.sqrt(2 / (n_effective or decomposition.n_samples)))
        errors = decomposition.explained_errors.copy()
        columns = (variances, ratios, np.cumsum(ratios), errors, sampling)
        self._columns = dict(zip(_COLUMN_FORMATS, columns, strict=True))
        self._names = create_component_axes(ratios.size).names or ()
        next_variances = np.append(variances, decomposition.next_variance)[1:]
        overlaps = variances * (1 - sampling) < next_variances * (1 + sampling)
        self.tied: Array = overlaps & (next_variances > 0) & (decomposition.rotation is None)

    def __getitem__(self, column: str) -> Array:
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def to_pandas(self) -> "pd.DataFrame":
        """Convert the table to pandas.

        Returns
        -------
        pandas.DataFrame
            One row per component, indexed by its name.
        """
        return import_optional("pandas", "tables").DataFrame(self._columns, index=self._names)

    def __repr__(self) -> str:
        rows, lines = self.format_cells(), []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for name, *cells in rows:
            padded = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
            lines.append("  ".join(padded).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def format_row(cells: list[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"

        header, *rows = self.format_cells()
        body = "".join(format_row(row, "td") for row in rows)
        return f"<table><thead>{format_row(header, 'th')}</thead><tbody>{body}</tbody></table>"

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows as strings. The middle of a long table is elided."""
        rows = [["component", *_COLUMN_FORMATS]]
        for index, name in enumerate(self._names):
            cells = [format(self[column][index], spec) for column, spec in _COLUMN_FORMATS.items()]
            rows.append([name, *cells])
        if self.tied.any():
            notes = ["note", *np.where(self.tied, "not distinct from the next", "").tolist()]
            rows = [[*row, note] for row, note in zip(rows, notes, strict=True)]
        if len(rows) > _MAX_PRINTED_ROWS + 1:
            rows[_MAX_PRINTED_ROWS - 9 : -5] = [["...", *[""] * (len(rows[0]) - 1)]]
        return rows


def export_variances(
    model: Model, out: TargetLike, overwrite: bool = False, n_effective: float | None = None
) -> None:
    """Write the `Summary` of `model` to `out`, with one row per component."""
    summary, rows = Summary(model.decomposition, n_effective), model.component_axis
    if get_writer_class(out).is_tabular:
        rows = _create_table_rows({"component": Coordinate((), np.array(rows.names))})
    columns = create_result_axes("statistic", list(summary))
    values = np.column_stack(list(summary.values()))
    _write_matrix(values, OutputSchema("variances", rows, columns, FLOAT64), out, overwrite)


def label_loadings(model: Model, kind: LoadingKind) -> object:
    """Return the loadings with the labels and units of the features. See `PCA.loadings`."""
    values, get_attrs = compute_loadings(model.decomposition, kind), partial(_get_attrs, kind)
    return label_feature_values(values, model.component_axis, model.features, "loadings", get_attrs)


def export_loadings(
    model: Model, kind: LoadingKind, out: TargetLike, overwrite: bool = False
) -> None:
    """Write the loadings to `out`: a table with a row per feature, or an array of components."""
    values, components = compute_loadings(model.decomposition, kind), model.component_axis
    if get_writer_class(out).is_tabular:
        rows = _create_table_rows(_get_label_columns(model.features))
        _write_matrix(values.T, OutputSchema("loadings", rows, components, FLOAT64), out, overwrite)
        return
    values, features = scatter_to_grid(values, model.features)
    variables = []
    for variable, _ in features.split_by_variable():
        dims, attrs = get_default_dims("feature", variable), _get_attrs(kind, variable)
        axes = add_name_coordinate(replace(variable, positions=(), dims=dims, attrs=attrs))
        variables.append(rename_conflicts(axes, components))
    columns = replace(variables[0], name=None)
    if features.variables:
        columns = Axes.from_variables(variables)
    _write_matrix(values, OutputSchema("loadings", components, columns, FLOAT64), out, overwrite)


def _get_attrs(kind: LoadingKind, variable: Axes) -> dict[str, str]:
    units = {"regression": variable.units, "contribution": "percent"}.get(kind)
    return {"units": units} if units else {}


def _write_matrix(values: Array, schema: OutputSchema, out: TargetLike, overwrite: bool) -> None:
    with resolve_target(out, overwrite, None, schema).open_session(schema) as session:
        for item in session.write_block(Block(values, region=(slice(0, len(values)),))):
            session.append(item)


def _create_table_rows(label_columns: dict[str, Coordinate]) -> Axes:
    coords = {name: replace(coord, dims=("row",)) for name, coord in label_columns.items()}
    return Axes(next(iter(coords.values())).values.shape, (0,), dims=("row",), coords=coords)


def _get_label_columns(features: Axes) -> dict[str, Coordinate]:
    """Return the table columns that identify `features`: their names or their coordinates."""
    if features.variables:
        return _concatenate_label_columns(features.variables)
    if features.names:
        columns = {"feature": Coordinate((), np.array(features.names, object))}
        for name, coord in features.coords.items():
            if len(coord.dims) == 1 and name not in coord.dims:  # The index repeats the names.
                columns[name] = coord
        return columns
    grid = features.cells.grid if features.cells else features
    flat_index = features.cells.index if features.cells else np.arange(features.size)
    index = np.unravel_index(flat_index, grid.shape or (1,))
    dims = get_default_dims("feature", grid)
    sizes = zip(dims, grid.shape, strict=True)
    coords = {dim: Coordinate((dim,), np.arange(size)) for dim, size in sizes} | dict(grid.coords)
    return {
        name: replace(coord, values=coord.broadcast_to(dims, grid.shape)[index])
        for name, coord in coords.items()
        if coord.dims
    }


def _concatenate_label_columns(variables: tuple[Axes, ...]) -> dict[str, Coordinate]:
    """Return the common columns of `variables`, or one text column if their coordinates differ."""
    names = np.array([variable.name for variable in variables], object)
    columns = {"variable": Coordinate((), names.repeat([variable.size for variable in variables]))}
    tables = [_get_label_columns(variable) for variable in variables]
    if any(table.keys() != tables[0].keys() for table in tables):
        labels = [str(axes.get_label(index)) for axes in variables for index in range(axes.size)]
        return columns | {"feature": Coordinate((), np.array(labels, object))}
    for name, coord in tables[0].items():
        values = np.concatenate([table[name].values for table in tables])
        columns[name] = replace(coord, values=values)
    return columns


def annotate_anndata(transformer: Transformer, data: "AnnData | Source") -> None:
    """Store the scores, loadings and variances in an AnnData, under scanpy's keys."""
    adata = data.data if isinstance(data, Source) else data
    if not hasattr(adata, "obsm"):
        raise TypeError(
            f"annotate expects an AnnData object; got {type(adata).__name__}. Open a large file "
            "with anndata.read_h5ad(path, backed='r')."
        )
    decomposition = transformer.model.decomposition
    scores = transformer.compute_score_matrix(data)
    gene_index = _locate_genes(transformer.model, data, adata)
    loadings = np.zeros((adata.n_vars, decomposition.variances.size))
    loadings[gene_index[gene_index >= 0]] = decomposition.directions.T[gene_index >= 0]
    adata.obsm["X_pca"], adata.varm["PCs"] = scores, loadings
    is_centered = decomposition.scaling.center
    adata.uns["pca"] = {
        "params": {"zero_center": is_centered, "use_highly_variable": False, "mask_var": None},
        "variance": decomposition.explained_variances.copy(),
        "variance_ratio": decomposition.variance_ratios,
    }


def _locate_genes(model: Model, data: "AnnData | Source", adata: "AnnData") -> Array:
    """Return the index in `adata.var` of each prepared feature, or -1 if it has none."""
    # The opened input has gene names even if the model has none. A matrix in `obsm` has no genes.
    names = open_raw_input(model.pipeline, data, allow_absent=True).schema.features.names
    selected = model.pipeline.selected_indices
    has_derived_features = selected is None and model.features.size != model.inputs.size
    if has_derived_features or set(names or ()).isdisjoint(adata.var_names):
        return np.full(model.features.size, -1)
    expected = create_column_axes(model.inputs.size, names)
    genes = create_column_axes(adata.n_vars, adata.var_names)
    index = align_schemas(expected, genes, actual_name="adata.var", allow_absent=True).index
    return index if selected is None else index[selected]
