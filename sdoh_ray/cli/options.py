"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Data = Annotated[list[str], Argument(help="Labelled sentences: files, folders, patterns or URLs.")]
Output = Annotated[str, Option("--output", "-o", help="A new or empty folder, or a URL.")]
Model = Annotated[str, Option(help="`starter`, or a model's folder or URL.")]
Preset = Annotated[str, Option(help="A preset's name, or a YAML file of settings.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting.")]
Workers = Annotated[int, Option(min=1, help="Processes that train one model; one per GPU.")]
Address = Annotated[
    str | None, Option(help="A Ray cluster to join, or `local`. Default: RAY_ADDRESS, else this machine.")
]
Encoding = Annotated[str, Option(help="The encoding of text files.")]
Splits = Annotated[
    str | None, Option(help="A folder of train.txt, validation.txt and test.txt, with row numbers from 0.")
]

_COLUMNS = "Columns"
TextColumn = Annotated[str | None, Option(help="Default: text or note_text.", rich_help_panel=_COLUMNS)]
IdColumn = Annotated[str | None, Option(help="Default: note_id.", rich_help_panel=_COLUMNS)]
PatientColumn = Annotated[str | None, Option(help="Default: patient_id or person_id.", rich_help_panel=_COLUMNS)]
DateColumn = Annotated[str | None, Option(help="Default: date or note_date.", rich_help_panel=_COLUMNS)]
Sentences = Annotated[bool, Option("--sentences", help="Each row is one sentence: do not split it.")]
