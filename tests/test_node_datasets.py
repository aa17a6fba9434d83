"""Training and prediction on a user's node tables, and on the published node datasets."""

import json
import os
from pathlib import Path

import pandas
import pytest
import torch

import neuralkg_sf
from neuralkg_sf.data.loading import load_task_dataset
from neuralkg_sf.training.options import resolve_options

MIRROR = os.environ.get("NEURALKG_SF_MIRROR") and Path(os.environ["NEURALKG_SF_MIRROR"]).resolve()
DEMO = load_task_dataset(resolve_options({"model_name": "GAT"}).data, "node_classification")
NODE_NAMES = ["=n0", "007", "7", *DEMO.nodes[3:]]
SMALL_MODEL = {"num_layers": 2, "emb_dim": 16, "lr": 0.01, "max_epochs": 50}


@pytest.fixture
def data_path(tmp_path):
    """A directory with the demo graph as tables, in which every fifth label is missing."""
    (directory := tmp_path / "graph").mkdir()
    index = pandas.Index(NODE_NAMES, name="Paper")
    features = pandas.DataFrame(DEMO.features.numpy() * 1000, index=index)
    features.add_prefix("word ").to_csv(directory / "features.csv", sep=";")
    edges = pandas.DataFrame([(index[u], index[v], 0.5) for u, v in DEMO.edges.T.tolist()])
    edges.to_csv(directory / "edges.tsv", sep="\t", index=False, header=["from", "to", "weight"])
    labels = [DEMO.classes[label] if i % 5 else "" for i, label in enumerate(DEMO.labels)]
    lines = (f"{name},{label}\r\n" for name, label in zip(NODE_NAMES, labels, strict=True))
    (directory / "labels.csv").write_text("".join(lines), "utf-8-sig")
    return directory


@pytest.mark.parametrize("model_name", ["GraphSAGE", "VanillaGNN"])
def test_predict_labels_unlabelled_nodes(run_cli, data_path, model_name):
    options = SMALL_MODEL | {"model_name": model_name, "data_path": data_path, "output_dir": "run"}
    assert "300 nodes" in run_cli(*(f"--{name}={value}" for name, value in options.items()))
    rows = json.loads(run_cli("predict", "run", "--format=json"))
    assert [row["node"] for row in rows] == NODE_NAMES[::5]
    expected = [DEMO.classes[label] for label in DEMO.labels[::5]]
    assert sum(row["label"] == label for row, label in zip(rows, expected, strict=True)) > 50
    error = run_cli("predict", "run", "--head=a", "--relation=b", fails=True)
    assert "for link prediction" in error
    assert "Test|accuracy" in json.loads(run_cli("evaluate", "run", "--json"))


def test_load_normalizes_unicode_and_reads_target_first_header(tmp_path):
    tables = {
        "features": "Zo\u00eb,1\nb,2\nc,3\nd,4\n",
        "edges": "Target,Source\nb,Zoe\u0308\nd,c\n",
        "labels": "Zoe\u0308,caf\u00e9\nb,cafe\u0301\nc,caf\u00e9\nd,tea\n",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text, "utf-8")
    options = {"model_name": "GAT", "data_path": tmp_path, "edge_direction": "as_given"}
    dataset = load_task_dataset(resolve_options(options).data, "node_classification")
    assert dataset.edges.T.tolist() == [[0, 1], [2, 3]]
    assert (dataset.classes, dataset.labels.tolist()) == (["caf\u00e9", "tea"], [0, 0, 0, 1])


def test_checkpoint_matches_classes_of_new_data_by_name(data_path, tmp_path):
    options = SMALL_MODEL | {"model_name": "GraphSAGE", "data_path": data_path}
    run = neuralkg_sf.train(output_dir=tmp_path / "a", **options)
    options = {"checkpoint_dir": run.path, "test_only": True, "data_path": data_path}
    labels = data_path / "labels.csv"
    labels.write_bytes(labels.read_bytes().replace(b"blue", b""))  # Removes the first class.
    tested = neuralkg_sf.train(output_dir=tmp_path / "b", **options)
    assert tested.predict(keep_known=True)["label"].equals(run.predict(keep_known=True)["label"])
    assert tested.metrics["Test|accuracy"] > 0.8
    labels.write_bytes(labels.read_bytes().replace(b"red", b"pink"))
    with pytest.raises(neuralkg_sf.UserError, match="no class 'pink'"):
        neuralkg_sf.train(output_dir=tmp_path / "c", **options)


@pytest.mark.skipif(not MIRROR, reason="Needs NEURALKG_SF_MIRROR.")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Cora", (2708, 1433, 7)),
        ("CiteSeer", (3327, 3703, 6)),
        ("PubMed", (19717, 500, 3)),
        ("Texas", (183, 1703, 5)),
        ("Wisconsin", (251, 1703, 5)),
        ("Cornell", (183, 1703, 5)),
        ("Actor", (7600, 932, 5)),
        ("Chameleon", (2277, 2325, 5)),
        ("Squirrel", (5201, 2089, 5)),
        ("Chameleon_filtered", (890, 2325, 5)),
        ("Squirrel_filtered", (2223, 2089, 5)),
    ],
)
def test_published_dataset_has_expected_size_and_trains(tmp_path, monkeypatch, name, sizes):
    monkeypatch.setenv("NEURALKG_SF_MIRROR", str(MIRROR))
    options = {"model_name": "OrderedGNN", "num_layers": 2, "emb_dim": 32, "max_epochs": 5}
    run = neuralkg_sf.train(
        dataset_name=name, split_index=9, output_dir=tmp_path / "run", **options
    )
    dataset = run.dataset
    assert (*dataset.features.shape, len(dataset.classes)) == sizes
    split_nodes = torch.cat([dataset.train, dataset.valid, dataset.test])
    assert len(split_nodes.unique()) == len(split_nodes)
    assert run.history[-1]["Train|loss"] < run.history[0]["Train|loss"]
