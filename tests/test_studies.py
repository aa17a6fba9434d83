"""`neuralkg-sf study`: study files, shared execution, and the study's report."""

import json
import re
from pathlib import Path

import pandas
import pytest
import yaml
from bs4 import BeautifulSoup
from graphs import make_random_dataset, write_dataset_directory

from neuralkg_sf.experiments.study_file import read_study
from neuralkg_sf.experiments.workers import create_shared_directory, try_acquire_lock
from neuralkg_sf.training.options import resolve_options

ROOT = Path(__file__).parent.parent
SMALL_OPTIONS = {"model_name": "RGCN", "emb_dim": 8, "max_steps": 6, "backend": "torch"}
RUN_COUNTS = {"table2": 900, "table3": 600, "figure1": 40, "figure3": 400, "table4": 8}
RUN_COUNTS |= {"laptop_umls": 108, "laptop_wn18rr": 38, "laptop_nodes": 60}
RUN_COUNTS |= {
    "recipes": 8,
    "embedding_recipes": 2,
    "node_controls": 360,
    "paper_rgcn": 4,
    "laptop_our_recipe": 24,
    "laptop_paper_recipe": 24,
    "laptop_encoders": 6,
}


def write_study(tmp_path, **grid):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump({"options": SMALL_OPTIONS, "grids": [grid]}))
    return "s.yaml"


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("config/studies/*.yaml")), ids=lambda path: path.stem
)
def test_read_study_lists_the_runs_of_a_shipped_study(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # Outside the checkout.
    assert len(read_study(f"config/studies/{path.name}", {}).runs) == RUN_COUNTS[path.stem]


def test_study_reports_the_setting_with_the_best_validation_mean(run_cli, tmp_path):
    study_path = write_study(
        tmp_path,
        method=["base", "sf"],
        gate=["learned", "random"],
        num_layers=[2, 3],
        lr=[0.001, 0.05],
        seed=[1, 2],
    )
    assert run_cli("study", study_path, "--dry_run").endswith("24 runs\n")
    assert not (tmp_path / "output").exists()
    run_cli("study", study_path, "--output_dir=s")

    results = pandas.read_csv(tmp_path / "s/report/results.csv").set_index("method")
    assert list(results.index) == ["sf", "base", "random gate"]
    metrics = {}
    for layers, lr in [(2, 0.001), (2, 0.05), (3, 0.001), (3, 0.05)]:
        runs = tmp_path.glob(f"s/lr={lr},method=base,num_layers={layers},*/metrics.json")
        metrics[layers, lr] = pandas.DataFrame(json.loads(path.read_text()) for path in runs)
    best = max(metrics, key=lambda key: metrics[key]["Eval|mrr"].mean())
    assert tuple(results.loc["base", ["layers", "lr"]]) == best
    assert results.loc["base", "test"] == pytest.approx(metrics[best]["Test|mrr"].mean())
    assert results.loc["base", "sd"] == pytest.approx(metrics[best]["Test|mrr"].std())

    page = BeautifulSoup((tmp_path / "s/report/index.html").read_text(), "html.parser")
    assert re.search(r"SF (is \w+ than|and) the random gate\.", page.text)
    assert [image["src"][:5] for image in page.find_all(src=True)] == ["data:"]
    gates = pandas.read_csv(tmp_path / "s/report/open_gates_RGCN_on_demo.csv")
    assert gates["coin flips"].tolist() == pytest.approx([1 / 8, 3 / 8, 3 / 8, 1 / 8])
    assert gates["share"].sum() == pytest.approx(1)
    assert {path.suffix for path in tmp_path.glob("s/report/depth_*")} == {
        ".csv",
        ".md",
        ".tex",
        ".svg",
        ".pdf",
    }


def test_study_skips_finished_and_locked_runs_and_continues_after_a_failure(run_cli, tmp_path):
    study_path = write_study(tmp_path, lr=[1e30, 0.01, 0.02])
    lock = try_acquire_lock(create_shared_directory(tmp_path / "s"), "lr=0.02")
    assert "1 runs finished, 1 failed, 1 with other workers" in run_cli(
        "study", study_path, "--output_dir=s"
    )
    lock.release()
    output = run_cli("study", study_path, "--output_dir=s")
    assert "lr=0.01" not in output and "2 runs finished, 1 failed" in output
    assert "lr=1e%2B30" in (tmp_path / "s/report/unfinished.csv").read_text()
    assert "changed emb_dim" in run_cli(
        "study", study_path, "--output_dir=s", "--emb_dim=4", fails=True
    )


def test_study_report_shows_every_varied_option(run_cli, tmp_path):
    decoders = ["DistMult", "TransE"]
    study_path = write_study(tmp_path, decoder_model=decoders, dropout=[0, 0.5], split_seed=3)
    run_cli("study", study_path, "--output_dir=s")
    settings = pandas.read_csv(tmp_path / "s/report/settings.csv")
    assert len(settings) == 4 and "split_seed" not in settings
    for row in settings.itertuples():
        name = f"decoder_model={row.decoder_model},dropout={row.dropout:g},split_seed=3"
        metrics = json.loads((tmp_path / "s" / name / "metrics.json").read_text())
        assert (row.valid, row.test) == pytest.approx((metrics["Eval|mrr"], metrics["Test|mrr"]))
    columns = ["decoder_model", "dropout", "test"]
    results = pandas.read_csv(tmp_path / "s/report/results.csv")[columns]
    assert results.to_dict("records") == settings.nlargest(1, "valid")[columns].to_dict("records")
    assert "decoder_model (DistMult, TransE)" in (tmp_path / "s/report/index.html").read_text()


def test_study_report_separates_data_files_with_the_same_name(run_cli, tmp_path):
    for seed in (1, 2):
        write_dataset_directory(make_random_dataset(seed), tmp_path / f"v{seed}/graph")
    run_cli("study", write_study(tmp_path, data_path=["v1/graph", "v2/graph"]), "--output_dir=s")
    results = pandas.read_csv(tmp_path / "s/report/results.csv")
    assert results["dataset"].tolist() == ["v1/graph", "v2/graph"]


def test_read_study_keeps_an_unquoted_duration(tmp_path):
    (tmp_path / "s.yaml").write_text("grids:\n- max_time: 10:00:00:00")
    (sources,) = read_study(str(tmp_path / "s.yaml"), {}).runs.values()
    assert resolve_options(*sources).trainer.max_time.days == 10


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (dict.fromkeys(["seed", "split_seed"], list(range(400))), "limit of 100,000 runs"),
        ({"seed": []}, "grids.0.seed"),
        ({"data_path": "a" * 300}, "limit of 255 characters"),
    ],
)
def test_study_rejects_an_invalid_grid(run_cli, tmp_path, grid, message):
    assert message in run_cli("study", write_study(tmp_path, **grid), fails=True)
    assert not (tmp_path / "output").exists()
