"""Choose an export, and check where it goes."""

from sdoh_ray.batch.exports.omop import write_omop
from sdoh_ray.batch.exports.patients import write_patients
from sdoh_ray.batch.exports.review import write_review
from sdoh_ray.batch.exports.scored import ScoredRun
from sdoh_ray.batch.exports.writing import new_file
from sdoh_ray.batch.output import TABLES
from sdoh_ray.errors import UserError
from sdoh_ray.storage import locate

_ENDINGS = {
    "patients": (".csv", ".parquet"),
    "omop": (".csv", ".parquet"),
    "html": (".html", ".htm"),
    "review": (".csv",),
}


def export(folder: str, kind: str, output: str, keep_text: bool, review_rows: int) -> list[str]:
    """Write one file. Returns what to tell the user: what it holds, then any remarks."""
    run, target = ScoredRun(folder, keep_text), locate(output)
    if target.suffix.lower() not in _ENDINGS[kind]:
        raise UserError(f"The {kind} export is one file. Give -o a name that ends in {' or '.join(_ENDINGS[kind])}.")
    if any(str(target).startswith(f"{run.folder / table}/") for table in TABLES):
        raise UserError(f"{output} would become part of one of the run's tables. Give -o another place.")
    with new_file(target) as draft:
        if kind == "html":
            from sdoh_ray.batch.exports.prevalence import write_page

            return write_page(run, draft)
        if kind == "review":
            return write_review(run, draft, review_rows)
        return {"patients": write_patients, "omop": write_omop}[kind](run, draft)
