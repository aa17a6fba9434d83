"""Times PyG's and PyKEEN's layers at NeuralKG's sizes and losses.

Neither library has that recipe, so their layers run in a plain-torch loop that is as efficient as
ours: it gets our sampler, encodes once for a test, and ranks by counting.
"""

from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.timing import Timing, time_median
from neuralkg_sf.config.options import Config
from neuralkg_sf.data.dataset import Dataset
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.evaluation.splits import choose_device
from neuralkg_sf.models.registry import build_model
from neuralkg_sf.training.link_prediction import LinkPrediction


class _RGCN(nn.Module):
    def __init__(self, config: Config, dataset: Dataset, library: str) -> None:
        super().__init__()
        width, relations = config.model.emb_dim, dataset.num_directed_relations
        self.entities = nn.Embedding(dataset.num_entities, width)
        self.relations = nn.Parameter(torch.randn(relations, width) * 0.1)
        self.layers, self.library = nn.ModuleList(), library
        for _ in range(config.model.num_layers):
            if library == "PyG":
                from torch_geometric.nn import FastRGCNConv, RGCNConv

                # The first loops over relations, and the second gathers a weight for each edge.
                layer_class = RGCNConv if relations < 100 else FastRGCNConv
                self.layers.append(layer_class(width, width, relations, num_blocks=100))
            else:
                from pykeen.nn.message_passing import BlockDecomposition

                sizes = {"num_relations": relations, "input_dim": width, "num_blocks": 100}
                self.layers.append(
                    nn.ModuleList([BlockDecomposition(**sizes), nn.Linear(width, width)])
                )

    def encode(self, graph: Graph, entities: Tensor | None) -> tuple[Tensor, Tensor]:
        state = self.entities.weight if entities is None else self.entities(entities)
        edges = torch.stack([graph.source, graph.target])
        for depth, layer in enumerate(self.layers):
            state = state.relu() if depth else state
            if isinstance(layer, nn.ModuleList):
                norm = 1 / graph.degree[graph.target]
                state = layer[0](
                    state, graph.source, graph.target, graph.relation, norm, layer[1](state)
                )
            else:
                state = layer(state, edges, graph.relation)
            state = F.dropout(state, 0.2, self.training)
        return state, self.relations

    def encode_query(self, heads: Tensor, relations: Tensor) -> Tensor:
        return heads * relations


class _CompGCN(nn.Module):
    def __init__(self, config: Config, dataset: Dataset, library: str) -> None:
        from pykeen.nn.modules import ConvEInteraction
        from pykeen.nn.representation import CompGCNLayer

        super().__init__()
        self.entities = nn.Parameter(torch.randn(dataset.num_entities, config.model.emb_dim) * 0.1)
        self.relations = nn.Parameter(
            torch.randn(dataset.num_directed_relations, config.model.emb_dim)
        )
        self.layer = CompGCNLayer(
            config.model.emb_dim,
            config.model.width,
            dropout=0.1,
            composition="multiplication",
            activation=nn.Tanh,
        )
        shape = {
            "embedding_height": 10,
            "kernel_height": 7,
            "kernel_width": 7,
        }
        self.conve = ConvEInteraction(1, 200, embedding_dim=200, input_dropout=0, **shape)
        self.register_buffer("triples", dataset.train.T.contiguous())

    def encode(self, graph: Graph, entities: Tensor | None) -> tuple[Tensor, Tensor]:
        triples = self.get_buffer("triples")
        state, relations = self.layer(self.entities, self.relations, triples[::2], triples[1])
        return F.dropout(state, 0.3, self.training), relations

    def encode_query(self, heads: Tensor, relations: Tensor) -> Tensor:
        image = torch.cat([heads, relations], dim=1).view(-1, 1, 20, 20)
        return self.conve.hr1d(self.conve.hr2d(image).flatten(1))


def time_layer_peer(library: str, workload: str, config: Config, dataset: Dataset) -> Timing:
    device = choose_device(config.runtime.accelerator)
    model = (_RGCN if config.model_name == "RGCN" else _CompGCN)(config, dataset, library).to(
        device
    )
    if workload == "test":
        with torch.no_grad():
            return Timing(
                time_median(
                    lambda: _rank_test_split(
                        model.eval(), dataset, config.evaluation.eval_bs, device
                    )
                )
            )
    sampler = LinkPrediction(build_model(config, dataset), dataset.to(device), config).sampler
    adam, steps = torch.optim.Adam(model.parameters(), config.trainer.lr, fused=True), count()

    def run_step() -> None:
        batch = sampler.sample(next(steps))
        states, relations = model.encode(batch.graph.compact(), batch.entities)
        queries = model.encode_query(
            F.embedding(batch.heads, states), F.embedding(batch.relations, relations)
        )
        if batch.candidates is None:
            scores = queries @ states.T
            labels = torch.full_like(scores, 1 / len(states))
            labels[tuple(batch.known)] += 1 - config.loss.smoothing
        else:
            scores = (F.embedding(batch.candidates, states) @ queries[:, :, None]).squeeze(2)
            labels = torch.zeros_like(scores)
            labels[:, 0] = 1
        adam.zero_grad()
        F.binary_cross_entropy_with_logits(scores, labels).backward()
        adam.step()

    return Timing(time_median(run_step))


def _rank_test_split(
    model: "_RGCN | _CompGCN", dataset: Dataset, size: int, device: torch.device
) -> Tensor:
    states, relations = model.encode(dataset.graph.to(device), None)
    ranks = []
    for triples in dataset.add_inverse_triples(dataset.test).split(size):
        known = dataset.known.find_answers(*triples.T[:2])
        heads, relation_ids, tails = triples.to(device).T
        scores = model.encode_query(states[heads], relations[relation_ids]) @ states.T
        true_scores = scores.gather(1, tails[:, None])
        scores[known] = -torch.inf
        ranks.append(1 + ((scores > true_scores).sum(1) + (scores >= true_scores).sum(1)) / 2)
    return torch.cat(ranks)
