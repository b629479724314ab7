"""The command that computes features."""

from typing import Annotated

from typer import Option

from sdoh_ray.cli import options as o


def featurize(
    data: o.Data,
    output: Annotated[str, Option("--output", "-o", help="The cache: a folder or URL, new or from an earlier run.")],
    features: Annotated[
        str, Option(metavar="LIST", help="Any of pos, dep, ent, medent, cui and toksdoh, with commas.")
    ],
    resources: Annotated[
        list[str] | None,
        Option("--resource", metavar="KEY=VALUE", help="What computes a feature, as in cui=pack.zip."),
    ] = None,
    address: o.Address = None,
    encoding: o.Encoding = "utf-8",
) -> None:
    """Compute per-token features for training, and report how much of the data they cover."""
    from sdoh_ray.cli import display
    from sdoh_ray.data.labelled import read_examples
    from sdoh_ray.errors import UserError
    from sdoh_ray.features.coverage import coverage, write_coverage
    from sdoh_ray.features.featurize import check, featurize
    from sdoh_ray.ray_cluster import connect
    from sdoh_ray.storage import locate

    names = [name.strip() for name in features.split(",")]
    given = {}
    for resource in resources or ():
        key, equals, value = resource.partition("=")
        if not equals:
            raise UserError(f"Cannot read --resource {resource}. Write KEY=VALUE, as in cui=pack.zip.")
        given[key] = value
    folder = locate(output)
    if folder.is_file():
        raise UserError(f"{output} is a file. Give -o a folder.")
    texts = [example.text for example in read_examples(data, encoding=encoding)[0]]
    check(names, given)

    with display.progress("Starting") as show, connect(address):
        computed = featurize(
            texts, names, given, folder, lambda key, done, total: show(f"{key}: {done:,} of {total:,}", done, total)
        )
    report = coverage(computed, texts)
    write_coverage(report, folder)

    def share(count: int) -> str:
        return f"{count:,} ({count / len(texts):.0%})"

    display.say(f"{len(texts):,} sentences, {report['distinct']:,} of them distinct\n")
    display.table(
        ["feature", "columns", "sentences marked", "computed now"],
        [[name, r["columns"], share(r["marked"]), f"{r['computed']:,}"] for name, r in report["features"].items()],
    )
    if concepts := report.get("concepts"):
        display.say(f"{concepts['distinct']:,} concepts, {concepts['defined']:,} of them with a definition\n")
        display.table(["concepts", "sentences"], list(enumerate(map(share, concepts["sentences_by_count"]))))
    display.say(f"Saved the features in {output}")
