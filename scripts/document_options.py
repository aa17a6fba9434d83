"""Prints docs/options.md from the declared options."""

from collections import defaultdict

from neuralkg_sf.config.options import SHARED_SECTIONS
from neuralkg_sf.config.pretraining import PretrainingOptions
from neuralkg_sf.models.configuration import DeclaredOption, list_options
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.decoders import DECODERS

INTRODUCTION = """# Options

A value comes from the model's defaults, then the YAML file, then flags; the last wins.
`--key value` and `--key=value` both work, and in Python the same names are keywords. Whichever of
`dataset_name` and `data_path` is set last selects the data. An option that the model does not read
has no effect, and the run's summary lists it as unused.

`NEURALKG_SF_DATA` is the directory for downloads (by default `dataset/`). `NEURALKG_SF_MIRROR` is a
directory or URL that replaces the download host.

`python scripts/document_options.py > docs/options.md` generates this page."""


def format_defaults(option: DeclaredOption) -> str:
    """Return the option's default, then each other value with the models that have it."""
    models_by_value = defaultdict(list)
    for name, model_class in MODELS.items():
        value = model_class.get_defaults().get(option.name, option.info.default)
        if value != option.info.default:
            models_by_value[str(value)].append(name)
    overrides = (f"`{value}` ({', '.join(names)})" for value, names in models_by_value.items())
    return "; ".join([f"`{option.info.default}`", *overrides])


def render_page() -> str:
    """Return the page, with one table for each section."""
    titles = {section: name.capitalize() for name, section in SHARED_SECTIONS.items()}
    titles |= {decoder.Options: "Decoder" for decoder in DECODERS.values()}
    rows: dict[str, list[str]] = {"Data": [], "Model": [], "Decoder": []}
    for option in list_options().values():
        row = f"| `{option.name}` | {format_defaults(option)} | {option.describe()} |"
        rows.setdefault(titles.get(option.section, "Model"), []).append(row)
    rows["Pretraining"] = [
        f"| `{name}` | `{info.default}` | {info.description} |"
        for name, info in PretrainingOptions.model_fields.items()
    ]
    header = ["| Option | Default | Description |", "| --- | --- | --- |"]
    tables = ("\n".join([f"## {title}\n", *header, *lines]) for title, lines in rows.items())
    return "\n\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(render_page())
