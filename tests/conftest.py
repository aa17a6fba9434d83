import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import neuralkg_sf
from neuralkg_sf.cli import main
from neuralkg_sf.models.registry import MODELS
from neuralkg_sf.nn.decoders import DECODERS

# Property tests generate the same examples in every run, and store none.
settings.register_profile(
    "deterministic",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("deterministic")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Make CUDA devices visible to tests.")


def pytest_configure(config):
    """Hide GPUs unless --gpu is given: most tests expect deterministic CPU results."""
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Must be set before Triton is imported.
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu was given, but torch finds no GPU.")


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, tmp_path_factory, monkeypatch):
    """Seed torch and redirect the dataset mirror, the downloads and the user's directories."""
    monkeypatch.setenv("NEURALKG_SF_MIRROR", str(tmp_path / "mirror"))
    monkeypatch.setenv("NEURALKG_SF_DATA", str(tmp_path / "downloads"))
    for name in ("XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("home")))
    torch.manual_seed(0)


@pytest.fixture(params=[1, 2], ids="{}-threads".format)
def thread_count(request):
    """Run the test with one and with two torch threads."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(previous_count)


@pytest.fixture(scope="session")
def demo_runs(tmp_path_factory):
    """NBFNet and R-GCN runs trained on the demo dataset, by model name."""
    directory = tmp_path_factory.mktemp("demo")
    options_by_model = {
        "NBFNet": {"num_layers": 3, "max_epochs": 4},
        "RGCN": {
            "emb_dim": 32,
            "num_blocks": 16,
            "train_bs": 128,
            "lr": 0.02,
            "max_epochs": 12,
            "decoder_model": "DistMult",
        },
    }
    return {
        name: neuralkg_sf.train(model_name=name, output_dir=directory / name, **options)
        for name, options in options_by_model.items()
    }


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """Run the CLI in-process in `tmp_path`. Returns stdout, or stderr if `fails` is true."""
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments, fails=False):
        capsys.readouterr()
        exit_code = main([str(argument) for argument in arguments])
        stdout, stderr = capsys.readouterr()
        assert exit_code == int(fails), stderr
        return stderr if fails else stdout

    return run_main


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    """Unregister the models and decoders that a test registers."""
    for registry in (MODELS, DECODERS):
        monkeypatch.setattr(registry, "_classes", dict(registry))
        monkeypatch.setattr(registry, "_builtin_names", set(registry._builtin_names))
