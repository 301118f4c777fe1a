"""`chunkpca report`: a self-contained HTML page about a fit, from the fit and one more pass."""

from collections.abc import Mapping, Sequence

from chunkpca._extras import import_optional
from chunkpca._model.fitting import open_fit_input
from chunkpca._solvers.settings import parse_settings
from chunkpca._storage.listing import parse_location
from chunkpca._storage.location import Location
from chunkpca._storage.staging import check_target, read_signature, stage_output
from chunkpca.report._analysis import analyze_data

_SIGNATURE = b'<meta name="generator" content="chunkpca">'


def write_report(
    data: object, paths: Sequence[str], parameters: Mapping[str, object], out: str, overwrite: bool
) -> None:
    """Fit `data`, which was opened from `paths`, with the `PCA` `parameters`, and write `out`."""
    page = import_optional("chunkpca.report._page", "plot")
    location = parse_location(out)
    if not location.name.lower().endswith((".html", ".htm")):
        raise ValueError(f"A report is a web page, so {location.name} must end in .html.")
    raw = open_fit_input(data, parse_settings(**parameters))

    def check_output() -> None:
        check_target(location, overwrite, raw.provenance.files, "report", _is_report)

    check_output()
    html = page.render_page(paths, raw.schema, analyze_data(data, raw.schema, parameters))
    with stage_output(location, overwrite, check_output) as staging:
        staging.write_text(html, encoding="utf-8", errors="replace")


def _is_report(location: Location) -> bool:
    return _SIGNATURE in read_signature(location, 1024)
