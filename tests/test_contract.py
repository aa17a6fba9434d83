"""The contract of every registered model, under each method that it supports."""

from typing import get_args

import pytest
import torch

import neuralkg_sf
from neuralkg_sf.config.options import Method
from neuralkg_sf.config.sections import NODE_CLASSIFICATION
from neuralkg_sf.models.registry import MODELS

SUPPORTED = [(name, method) for name in MODELS for method in MODELS[name].supported_methods]
UNSUPPORTED = sorted(
    {(name, method) for name in MODELS for method in get_args(Method)} - {*SUPPORTED}
)


def get_training_options(model_class):
    """Return options under which a small model learns the demo dataset within seconds."""
    options = {"num_layers": 2, "emb_dim": 32, "lr": 0.01}
    if model_class.task == NODE_CLASSIFICATION:
        return options | {"max_steps": 40}
    if not model_class.has_entity_embeddings:
        return options | {"max_steps": 25}
    options |= {"num_blocks": 16, "decoder_model": "DistMult"}
    return options | {"max_steps": 120, "train_bs": 256, "lr": 0.02}


@pytest.mark.parametrize(("model_name", "method"), SUPPORTED)
def test_model_trains_reloads_and_predicts(tmp_path, model_name, method):
    options = get_training_options(MODELS[model_name])
    run = neuralkg_sf.train(model_name=model_name, method=method, output_dir=tmp_path, **options)
    assert all(weight.isfinite().all() for weight in run.model.parameters())
    assert neuralkg_sf.load(tmp_path).evaluate().items() <= run.metrics.items()
    if run.config.classifies_nodes:
        assert run.metrics["Test|accuracy"] > 0.8  # The features alone give about 0.63.
        assert len(run.predict(keep_known=True)) == len(run.export()) == 300
        return
    assert run.metrics["Test|mrr"] > 0.2  # A random ranking gives 0.024.
    head, relation, tail = run.ranks().iloc[0, :3]
    assert len(run.predict(head=head, relation=relation)) == 10
    assert len(run.export(head=head, relation=relation)) == 261
    if run.model.explanation is None:
        with pytest.raises(neuralkg_sf.UserError, match="explain"):
            run.explain(head, relation, tail)
    else:
        assert torch.tensor(run.explain(head, relation, tail)["support"].tolist()).isfinite().all()


@pytest.mark.parametrize(("model_name", "method"), UNSUPPORTED)
def test_train_rejects_unsupported_method(model_name, method):
    with pytest.raises(neuralkg_sf.UserError, match=f"does not support method {method}"):
        neuralkg_sf.train(model_name=model_name, method=method)
