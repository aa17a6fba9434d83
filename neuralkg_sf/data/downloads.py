"""Downloads and caches published datasets. `published.sha256` pins each file's commit and hash."""

import os
import shutil
import tarfile
from functools import cache
from importlib.resources import files
from pathlib import Path

import pooch

from neuralkg_sf.data.dataset import SPLITS
from neuralkg_sf.data.io.delimited import parse_delimited
from neuralkg_sf.data.io.graphs import NamedGraph
from neuralkg_sf.data.io.tables import CsvOptions
from neuralkg_sf.data.io.triples import extract_triples
from neuralkg_sf.errors import UserError

_HOST = "https://raw.githubusercontent.com"
_PUBLISHED_FORMAT = CsvOptions(delimiter="tab", header=False)
_GRAIL_GRAPHS = [
    f"{source}_v{version}{suffix}"
    for source in ("WN18RR", "fb237", "nell")
    for version in (1, 2, 3, 4)
    for suffix in ("", "_ind")
]
# Their training split is the file msg.txt.
_INGRAM_GRAPHS = [
    "NL-0",
    *(f"{source}-{percent}" for source in ("NL", "FB", "WK") for percent in (25, 50, 75, 100)),
]
CODEX_GRAPHS = {"CoDEx-S": "codex-s", "CoDEx-M": "codex-m"}
# The archive or directory of each known knowledge graph, as the suffix of its URL.
GRAPHS = {
    "WN18RR": "WN18RR.tar.gz",
    "FB15K237": "FB15k-237.tar.gz",
    "YAGO3-10": "YAGO3-10.tar.gz",
    "UMLS": "umls.tar.gz",
    "Kinships": "kinship.tar.gz",
    "Nations": "nations.tar.gz",
    **CODEX_GRAPHS,
    **{name: name for name in (*_GRAIL_GRAPHS, *_INGRAM_GRAPHS)},
}


@cache
def load_checksums() -> dict[str, str]:
    """Return the SHA-256 of each published file, by its URL path."""
    lines = (files("neuralkg_sf.data") / "published.sha256").read_text("utf-8").splitlines()
    return {path: digest for digest, path in map(str.split, lines)}


def get_data_directory() -> Path:
    """Return the download cache: `NEURALKG_SF_DATA`, or `dataset` in the working directory."""
    return Path(os.environ.get("NEURALKG_SF_DATA") or "dataset").expanduser()


def fetch_file(url_suffix: str, target: Path) -> Path:
    """Download a published file unless it is cached. It is verified, then moved into place.

    Args:
        url_suffix: The last path components of the file's URL.
        target: The file's path in the cache.

    Returns:
        `target`.

    Raises:
        UserError: If the download fails or has the wrong checksum.
    """
    (path,) = (path for path in load_checksums() if path.endswith(f"/{url_suffix}"))
    url = f"{(os.environ.get('NEURALKG_SF_MIRROR') or _HOST).rstrip('/')}/{path}"
    is_http = url.startswith(("http://", "https://"))
    pooch.get_logger().setLevel("WARNING")
    try:
        pooch.retrieve(
            url,
            f"sha256:{load_checksums()[path]}",
            fname=target.name,
            path=target.parent,
            downloader=pooch.HTTPDownloader(timeout=30) if is_http else _copy_file,
        )
    except (OSError, ValueError) as error:
        is_corrupt = "hash of downloaded file" in str(error)
        reason = "its SHA-256 does not match" if is_corrupt else str(error)
        raise UserError(
            f"Cannot fetch {url}: {reason}. To supply it manually, save {_HOST}/{path} as {target}."
        ) from error
    return target


def read_known_graph(name: str) -> NamedGraph:
    """Return the three splits of the graph that is called `name` in `GRAPHS`.

    Raises:
        UserError: If the download fails.
    """
    graph = NamedGraph()
    for split, content in _fetch_splits(name).items():
        graph.splits[split] = parse_published_triples(content, f"{name} {split}")
    return graph


def parse_published_triples(content: bytes, source_name: str) -> list[tuple[str, str, str]]:
    """Return the rows of a published file of triples. `source_name` labels an error."""
    table = parse_delimited(content, source_name, _PUBLISHED_FORMAT, min_columns=3)
    return extract_triples(table, _PUBLISHED_FORMAT).rows


def _copy_file(url: str, target: str, _pooch: object) -> None:
    shutil.copyfile(url.removeprefix("file://"), target)


def _fetch_splits(name: str) -> dict[str, bytes]:
    """Return the content of each split's file. An archive is not extracted to disk."""
    directory = get_data_directory()
    if not GRAPHS[name].endswith(".tar.gz"):
        file_names = {split: f"{split}.txt" for split in SPLITS}
        if name in _INGRAM_GRAPHS:
            file_names["train"] = "msg.txt"
        return {
            split: fetch_file(f"{GRAPHS[name]}/{file}", directory / name / file).read_bytes()
            for split, file in file_names.items()
        }
    with tarfile.open(fetch_file(GRAPHS[name], directory / f"{name}.tar.gz")) as archive:
        contents = {
            member.name: file.read() for member in archive if (file := archive.extractfile(member))
        }
    return {split: contents[f"{split}.txt"] for split in SPLITS}
