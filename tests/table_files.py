"""Sample triples and file helpers for the tests of the readers."""

from neuralkg_sf.data.io.graphs import read_graph
from neuralkg_sf.data.io.tables import CsvOptions

COLUMNS = ["head", "relation", "tail"]
FACTS = [
    ("café", "treats", "New York"),
    ("nan", "treats", "NA"),
    ("007", "causes", "7"),
    ("New York", "treats", "007"),
    ("7", "causes", "café"),
]
# Large enough for column statistics. Heads and tails share names in the first graph only.
RING = [(f"p{i % 15}", f"r{i % 2}", f"p{(i + 1) % 15}") for i in range(30)]
BIPARTITE = [(f"user {i % 7}", ("READ", "WROTE")[i % 2], f"book {i % 9}") for i in range(30)]


def format_rows(rows=FACTS, delimiter=",", end="\n"):
    return "".join(delimiter.join(map(str, row)) + end for row in rows)


def reorder_columns(rows, *order):
    return [tuple(row[index] for index in order) for row in rows]


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_facts(source, **options):
    return read_graph(source, CsvOptions(**options)).splits["train"]


def get_named_triples(dataset, split="train"):
    entities, relations = dataset.entities, dataset.relations
    triples = getattr(dataset, split).tolist()
    return [(entities[h], relations[r], entities[t]) for h, r, t in triples]
