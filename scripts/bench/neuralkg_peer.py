"""Times stock NeuralKG, through its own samplers, LitModels and ranking."""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch

from bench.timing import Timing, time_median
from neuralkg_sf.bridge.engine import write_ids
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import SPLITS, Dataset


def time_neuralkg(workload: str, config: Config, dataset: Dataset) -> Timing:
    from neuralkg import data
    from neuralkg.eval_task import link_predict
    from neuralkg.lit_model import CompGCNLitModel, RGCNLitModel
    from neuralkg.model import RGCN, CompGCN

    is_rgcn = config.model_name == "RGCN"
    loss, sampler_prefix = ("RGCN_Loss", "Graph") if is_rgcn else ("Cross_Entropy_Loss", "CompGCN")
    neuralkg_options = {
        "loss_name": loss,
        "optim_name": "Adam",
        "use_weight": False,
        "inp_drop": 0.2,
    }
    args = Namespace(**config.as_options() | neuralkg_options)
    with tempfile.TemporaryDirectory() as args.data_path:
        write_ids(dataset, Path(args.data_path), SPLITS)
        sampler = getattr(data, f"{sampler_prefix}Sampler")(args)
    lit_model = RGCNLitModel(RGCN(args), args) if is_rgcn else CompGCNLitModel(CompGCN(args), args)
    if workload == "step":
        examples, adam = sampler.get_train(), lit_model.configure_optimizers()["optimizer"]

        def run_step() -> None:
            indices = np.random.permutation(len(examples))[: config.trainer.train_bs]
            adam.zero_grad()
            lit_model.training_step(sampler.sampling([examples[i] for i in indices]), 0).backward()
            adam.step()

        return Timing(time_median(run_step))
    # Tail ranking over triples and their inverses; its own test loop would do that twice. R-GCN
    # makes a queries × entities × width tensor, so its batch is the largest that takes 5 GB.
    size = int(5e9 / (4 * args.num_ent * args.emb_dim)) if is_rgcn else config.evaluation.eval_bs
    queries = sampler.get_test()
    test_sampler = getattr(data, f"{sampler_prefix}TestSampler")(sampler)
    size = min(size, len(queries))
    lit_model.eval()
    with torch.no_grad():
        seconds = time_median(
            lambda: link_predict(test_sampler.sampling(queries[:size]), lit_model.model, "tail")
        )
    return Timing(seconds * len(queries) / size, size / len(queries))
