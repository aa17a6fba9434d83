"""Run directories of every released format open and resume, and damaged files are detected.

The files in stored_runs/ stand for what users have on their disks. Never write them again.

format_1_all_models.tar.xz was written by release 0.1.0. It holds the data, and one run for each
model and method that was interrupted after 3 of 6 epochs. A run's expected.json has that release's
`scores` from `predict`, and its `losses` for all 6 epochs after resuming.
"""

import json
import shutil
import subprocess
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import neuralkg_sf
from neuralkg_sf import UserError
from neuralkg_sf.runs.directory import FORMAT, RunDirectory
from neuralkg_sf.runs.revision import get_code_revision

STORED_RUNS = Path(__file__).parent / "stored_runs"
ARCHIVE = STORED_RUNS / "format_1_all_models.tar.xz"
with tarfile.open(ARCHIVE) as archive:
    ARCHIVED_RUNS = [Path(name).parent.name for name in archive.getnames() if "run.json" in name]


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("archive")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def copy_run(archive_directory, tmp_path, monkeypatch):
    """Return a function that copies an archived run into a working directory with its data."""
    ignore_runs = shutil.ignore_patterns("runs")
    shutil.copytree(archive_directory, tmp_path, ignore=ignore_runs, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(archive_directory / "runs" / name, tmp_path / "run")


def register_pyg_encoders():
    from torch_geometric.nn import GCNConv, RGCNConv

    neuralkg_sf.register_encoder("GCN", lambda width: GCNConv(width, width))
    neuralkg_sf.register_encoder(
        "PyGRGCN", lambda width, count: RGCNConv(width, width, count), task="link_prediction"
    )


def assert_scores_match(path, expected):
    """Known facts are left out: they are now scored without their own edges."""
    run = neuralkg_sf.load(path, backend="torch")
    if run.config.classifies_nodes:
        table = run.predict(keep_known=True)
        names, scores = table["node"], table["probability"]
    else:
        table = run.predict(head="e1", relation="r0", top_k=99)
        names, scores = table["entity"], table["score"]
    assert len(names) >= 8
    assert list(scores) == pytest.approx([expected[name] for name in names], rel=1e-4, abs=1e-5)


def read_optimizer_steps(path):
    checkpoint = load_file(path / "last.safetensors")
    return sorted(int(value) for key, value in checkpoint.items() if key.endswith(".step"))


@pytest.mark.parametrize("name", ARCHIVED_RUNS)
def test_format_1_run_keeps_scores_and_resumes(copy_run, name):
    if name.startswith(("GCN", "PyGRGCN")):
        register_pyg_encoders()
    path = copy_run(name)
    expected = json.loads((path / "expected.json").read_text())
    assert_scores_match(path, expected["scores"])
    if name.endswith("neuralkg") and find_spec("dgl") is None:
        return  # Such a run opens without DGL, but trains only with it.

    state_count = len(read_optimizer_steps(path))
    run = neuralkg_sf.train(output_dir=path, resume=True, checkpoint_seconds=60)
    # A parameter whose optimizer state was lost would have fewer steps.
    assert read_optimizer_steps(path) == [run.metrics["steps"]] * state_count
    assert run.about["format"] == FORMAT
    losses = [record["Train|loss"] for record in run.history]
    assert len(losses) == 6
    if run.config.model.method != "sf":  # These runs draw no random numbers.
        assert losses == pytest.approx(expected["losses"], rel=1e-3)


@pytest.mark.parametrize(
    "stored", sorted(STORED_RUNS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_finished_run_keeps_metrics_and_resumes(tmp_path, stored):
    path = shutil.copytree(stored, tmp_path / "run")
    expected = json.loads((path / "metrics.json").read_text())
    metrics = neuralkg_sf.load(path, backend="torch").evaluate()
    assert metrics == pytest.approx({key: v for key, v in expected.items() if "|" in key})
    resumed = neuralkg_sf.train(
        output_dir=path, resume=True, early_stop_patience=99, backend="torch"
    )
    assert resumed.metrics["steps"] > expected["steps"]


@pytest.mark.parametrize("completed_writes", [1, 2, 3])
def test_interrupted_format_upgrade_leaves_run_usable(copy_run, monkeypatch, completed_writes):
    path = copy_run("RGCN-fa")
    expected = json.loads((path / "expected.json").read_text())
    write_tensors, written = RunDirectory.write_tensors, []

    def write_then_interrupt(directory, name, tensors):
        write_tensors(directory, name, tensors)
        written.append(name)
        if len(written) == completed_writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunDirectory, "write_tensors", write_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        neuralkg_sf.train(output_dir=path, resume=True)
    assert RunDirectory(path).read_metadata()["format"] == 1
    assert_scores_match(path, expected["scores"])
    history = neuralkg_sf.train(output_dir=path, resume=True).history
    assert history[-1]["Train|loss"] == pytest.approx(expected["losses"][-1], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "file", "old", "new"),
    [
        ("RGCN-single_file", "facts.tsv", "\n", "\ne0\tr0\tunknown\n"),
        ("RGCN-base", "links/valid.txt", "r0", "r1"),
        ("GraphSAGE-base", "nodes/labels.csv", "c0", "c1"),
        ("GraphSAGE-base", "nodes/features.csv", ",0.", ",5."),
        ("GraphSAGE-base", "nodes/edges.csv", "target\n", "target\nn0,n0\n"),
    ],
)
def test_format_1_resume_rejects_changed_data(copy_run, name, file, old, new):
    path = copy_run(name)
    Path(file).write_text(Path(file).read_text().replace(old, new, 1))
    with pytest.raises(UserError, match="has changed"):
        neuralkg_sf.train(output_dir=path, resume=True)


@pytest.fixture
def run_path(copy_run):
    """A finished run of the current format."""
    options = {"model_name": "RGCN", "emb_dim": 4, "num_blocks": 2, "backend": "torch"}
    return neuralkg_sf.train(data_path="links", output_dir="new", max_steps=2, **options).path


@pytest.mark.parametrize(
    "file", ["best.safetensors", "graph.safetensors", "names.json", "run.json"]
)
def test_load_names_truncated_file(run_path, file):
    (run_path / file).write_bytes((run_path / file).read_bytes()[:20])
    with pytest.raises(UserError, match=f"{file} is damaged"):
        neuralkg_sf.load(run_path)


@pytest.mark.parametrize("name", ["best", "graph", "last"])
def test_checksum_detects_zeroed_bytes(run_path, name):
    file = run_path / f"{name}.safetensors"
    file.write_bytes(file.read_bytes()[:-48] + bytes(48))
    with pytest.raises(UserError, match=f"{name}.safetensors is damaged: its checksum"):
        neuralkg_sf.train(output_dir=run_path, resume=True)


def test_checksum_detects_changed_name(run_path):
    file = run_path / "names.json"
    file.write_text(file.read_text().replace('"e1"', '"f1"'))
    with pytest.raises(UserError, match="names.json is damaged"):
        neuralkg_sf.load(run_path)


def test_load_rejects_file_without_checksum(run_path):
    file = run_path / "best.safetensors"
    save_file({key: torch.zeros_like(t) for key, t in load_file(file).items()}, file)
    with pytest.raises(UserError, match="best.safetensors is damaged: it has no checksum"):
        neuralkg_sf.load(run_path)


def test_run_records_code_revision(run_path):
    assert neuralkg_sf.load(run_path).about["revision"] == get_code_revision()


def commit_files(repository, *names):
    """Create a git repository with these empty files, and return its commit."""
    for name in names:
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).touch()
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", *names], ["commit", "-qm", "Add files"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_get_code_revision_reads_checkout(tmp_path):
    commit = commit_files(tmp_path, "setup.py", "neuralkg_sf/__init__.py")
    assert get_code_revision(tmp_path / "neuralkg_sf") == commit
    (tmp_path / "neuralkg_sf/__init__.py").write_text("changed = True")
    assert get_code_revision(tmp_path / "neuralkg_sf") == f"{commit}-dirty"


@pytest.mark.parametrize("site_packages", [".", ".venv/site-packages"])
def test_get_code_revision_ignores_user_repository(tmp_path, site_packages):
    commit_files(tmp_path, "setup.py")
    package = tmp_path / site_packages / "neuralkg_sf"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    assert get_code_revision(package) is None

    metadata = tmp_path / site_packages / "neuralkg_sf-1.0.dist-info"
    metadata.mkdir()
    (metadata / "direct_url.json").write_text('{"vcs_info": {"commit_id": "abc123"}}')
    assert get_code_revision(package) == "abc123"
