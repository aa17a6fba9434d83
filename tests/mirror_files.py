"""Replaces published dataset files by generated ones, in the test's mirror directory."""

import hashlib
import json
import os
import random
from pathlib import Path

from table_files import format_rows

from neuralkg_sf.data import downloads


def replace_published_file(monkeypatch, url_suffix, content):
    """Replace the file that ends in `url_suffix`, and its checksum, by triples or a JSON object."""
    checksums = dict(downloads.load_checksums())
    (url_path,) = (path for path in checksums if path.endswith(f"/{url_suffix}"))
    text = json.dumps(content) if isinstance(content, dict) else format_rows(content, "\t")
    path = Path(os.environ["NEURALKG_SF_MIRROR"]) / url_path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    checksums[url_path] = hashlib.sha256(text.encode()).hexdigest()
    monkeypatch.setattr(downloads, "load_checksums", lambda: checksums)


def write_codex_stand_in(monkeypatch):
    """Replace CoDEx-S by a small random graph with the labels that the tutorial uses."""
    first_labels = {"human": "Elvis Presley", "city": "Paris", "occupation": "musician"}
    counts, labels, types = {"human": 60, "city": 6, "occupation": 6}, {}, {}
    for kind, count in counts.items():
        for index in range(count):
            labels[entity := f"Q{len(labels)}"] = f"{kind} {index}" if index else first_labels[kind]
            types[entity] = [kind]
    people, cities, occupations = ([e for e in types if types[e] == [kind]] for kind in counts)
    facts, negatives = [], []
    for index, person in enumerate(people, start=1):
        for relation, tails in (("P19", cities), ("P551", cities), ("P106", occupations)):
            facts.append((person, relation, tails[index % 6]))
            negatives.append((person, relation, tails[(index + 1) % 6]))
    random.Random(0).shuffle(facts)
    relations = {"P19": "place of birth", "P551": "residence", "P106": "occupation"}
    contents = {
        "codex-s/train.txt": facts[50:],
        "codex-s/valid.txt": facts[:40],
        "codex-s/test.txt": facts[40:50],
        "codex-s/valid_negatives.txt": negatives[:40],
        "codex-s/test_negatives.txt": negatives[40:50],
        "entity2types.json": types,
    }
    for name, table in (("entities", labels), ("relations", relations), ("types", first_labels)):
        entries = {key: {"label": key if name == "types" else table[key]} for key in table}
        contents[f"en/{name}.json"] = entries
    for url_suffix, content in contents.items():
        replace_published_file(monkeypatch, url_suffix, content)
