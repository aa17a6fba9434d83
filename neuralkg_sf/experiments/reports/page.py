"""A report's HTML page, and the files of its tables and figures."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pandas import DataFrame

from neuralkg_sf.console import escape_control_characters
from neuralkg_sf.errors import UserError
from neuralkg_sf.experiments.reports.tables import format_cells, render_latex, render_markdown
from neuralkg_sf.files import read_bytes, write_atomically
from neuralkg_sf.output import format_table

FIGURE_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
_TEMPLATE = (files("neuralkg_sf.experiments.reports") / "page.html").read_text("utf-8")
# A page is recognized as a report by this rule of the template's style sheet. Each caption names
# one file, and the others of that table or figure differ from it only in the suffix.
_SIGNATURE = b"figure { margin: 1.5rem 0; overflow-x: auto; break-inside: avoid; }"
_CAPTION_FILE = re.compile(r"<code>([\w-]+)\.(csv|pdf)</code></figcaption>")
_SUFFIXES = {"csv": ("csv", "md", "tex"), "pdf": ("pdf", "svg")}
_MAX_STEM_LENGTH = 60  # At up to 4 bytes per character, within a file name's 255 bytes.


class Page:
    """Collects a report's blocks and files in memory, until `write_files`.

    Args:
        output_directory: Where the files will be written.

    Attributes:
        title: The page's title.

    Raises:
        UserError: If `output_directory` has an `index.html` that is not a report.
    """

    def __init__(self, output_directory: Path) -> None:
        self.title = ""
        self._directory = output_directory
        self._blocks: list[dict[str, Any]] = []
        self._files: dict[str, str | bytes] = {}
        self._check_replaceable(["index.html"])

    def add_heading(self, text: str) -> None:
        """Append a section heading."""
        self._blocks.append({"heading": text})

    def add_paragraph(self, text: str) -> None:
        """Append a paragraph of plain text."""
        self._blocks.append({"text": text})

    def add_table(self, name: str, table: DataFrame, caption: str) -> None:
        """Append a table, also saved under `name` as CSV (unrounded), Markdown and LaTeX."""
        stem, cells = self._choose_stem(name, "csv"), format_cells(table)
        is_numeric = [dtype.kind in "iuf" for dtype in table.dtypes]
        self._files |= {
            f"{stem}.csv": format_table(table, "csv").encode("utf-8-sig"),
            f"{stem}.md": render_markdown(cells),
            f"{stem}.tex": render_latex(cells, is_numeric),
        }
        rows = [zip(row, is_numeric, strict=True) for row in (cells.columns, *cells.to_numpy())]
        self._blocks.append({"header": rows[0], "rows": rows[1:], "caption": caption, "name": stem})

    @contextmanager
    def add_figure(self, name: str, panel_count: int, caption: str) -> Iterator[list[Axes]]:
        """Yield a figure's axes. It is then appended, and saved under `name` as PDF and SVG."""
        stem, column_count = self._choose_stem(name, "pdf"), min(panel_count, 2)
        row_count = -(-panel_count // column_count)
        with matplotlib.rc_context(FIGURE_STYLE):
            figure = Figure(figsize=(4.4 * column_count, 3 * row_count), layout="constrained")
            yield [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
            for suffix in ("pdf", "svg"):
                figure.savefig(content := io.BytesIO(), format=suffix)
                self._files[f"{stem}.{suffix}"] = content.getvalue()
        image = base64.b64encode(content.getvalue()).decode()
        self._blocks.append({"image": image, "caption": caption, "name": stem})

    def write_files(self) -> Path:
        """Replace any earlier report in the directory, and return the path of `index.html`.

        Raises:
            UserError: If another file would be replaced, or if a file cannot be written.
        """
        template = jinja2.Template(
            _TEMPLATE, autoescape=True, finalize=lambda text: escape_control_characters(str(text))
        )
        # The page comes first: it lists the other files, so an interrupted report is replaceable.
        contents = {"index.html": template.render(title=self.title, blocks=self._blocks)}
        obsolete_names = self._check_replaceable([*contents, *self._files]) - {*contents}
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            for name in obsolete_names - {*self._files}:
                (self._directory / name).unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write in {self._directory}: {error.strerror}.") from error
        for name, content in (contents | self._files).items():
            write_atomically(self._directory / name, content)
        return self._directory / "index.html"

    def _choose_stem(self, name: str, suffix: str) -> str:
        """Return a portable file stem for `name` that no earlier block uses with `suffix`."""
        base = re.sub(r"[^\w-]+", "_", name)[:_MAX_STEM_LENGTH]
        stems = (base if number == 1 else f"{base}_{number}" for number in count(1))
        return next(stem for stem in stems if f"{stem}.{suffix}" not in self._files)

    def _check_replaceable(self, names: list[str]) -> set[str]:
        """Return the earlier report's file names. Raise if one of `names` is any other file."""
        index_path, earlier_names = self._directory / "index.html", set()
        if index_path.is_file() and _SIGNATURE in (page := read_bytes(index_path)):
            earlier_names = {"index.html"} | {
                f"{stem}.{suffix}"
                for stem, kind in _CAPTION_FILE.findall(page.decode(errors="replace"))
                for suffix in _SUFFIXES[kind]
            }
        for name in names:
            if name not in earlier_names and os.path.lexists(self._directory / name):
                raise UserError(
                    f"{self._directory / name} exists, and is not part of an earlier report. "
                    "Choose another output_dir."
                )
        return earlier_names
