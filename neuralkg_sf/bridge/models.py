"""SFRGCN, SFCompGCN and SFNBFNet. Each takes NeuralKG's `args`, which may hold our options too."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from dgl.nn.pytorch import RelGraphConv
from neuralkg.model import RGCN, CompGCN
from neuralkg.model.GNNModel.CompGCN import CompGCNCov
from torch import Tensor, nn

from neuralkg_sf.bridge.layers import Edges, FilteredCompGCNCov, FilteredRelGraphConv
from neuralkg_sf.bridge.options import translate_sources
from neuralkg_sf.bridge.stock_models import STOCK_BLOCK_COUNT, STOCK_MODELS, compute_block_count
from neuralkg_sf.bridge.weights import CONVE_PARTS
from neuralkg_sf.data.graph import Graph
from neuralkg_sf.errors import UserError
from neuralkg_sf.models.configuration import build_config, list_options
from neuralkg_sf.models.entity_model import EntityScorer
from neuralkg_sf.models.nbfnet import NBFNet
from neuralkg_sf.nn.decoders import DECODERS, Decoder
from neuralkg_sf.nn.decoders.conve import ConvE
from neuralkg_sf.nn.gate import Gate
from neuralkg_sf.nn.initialization import find_nearest_divisor
from neuralkg_sf.nn.norm import SharedBatchNorm
from neuralkg_sf.nn.stack import SelfFilteredStack

# Options that the user's own script and Trainer implement, in NeuralKG's terms.
_SCRIPT_OPTIONS = ("accelerator", "devices", "loss_name", "train_bs", "max_time", "test_only")


def _resolve_config(args: Namespace, model_name: str, **defaults: Any) -> Any:
    """Return the engine's config in `args`, or else read `args` as a NeuralKG config."""
    if hasattr(args, "sf_config"):
        return args.sf_config
    keys = list_options().keys() - {*_SCRIPT_OPTIONS}
    source = {key: value for key, value in vars(args).items() if key in keys}
    source["model_name"] = model_name
    if model_name in STOCK_MODELS:
        source["litmodel_name"] = f"{model_name}LitModel"
    translation = translate_sources([source])
    return build_config(
        translation.get_defaults(), defaults, *translation.sources, {"quality_refresh": 1}
    )


def _build_decoder(config: Any, num_entities: int) -> Decoder:
    return DECODERS[config.model.decoder_model](
        num_entities, config.model.width, **dict(config.decoder)
    )


def _convert_graph(edges: Edges) -> Graph:
    source, target = edges.graph.edges()
    triples = torch.stack([source, edges.relation, target], dim=1)
    return Graph.from_triples(triples, edges.graph.num_nodes())


def _get_test_queries(batch: Mapping[str, Any], mode: str, num_relations: int) -> Tensor:
    """Return (entity, relation), [n, 2]. A head query is the tail query of the inverse relation."""
    heads, relations, tails = batch["positive_sample"].unbind(1)
    if mode.startswith("head"):
        return torch.stack([tails, (relations + num_relations // 2) % num_relations], dim=1)
    return torch.stack([heads, relations], dim=1)


def _encode(model: Any, edges: Edges, embeddings: Tensor, relations: list[Tensor]) -> Tensor:
    quality = model.quality.bind(model.decoder, _convert_graph(edges), None, relations)
    return model.stack(embeddings, [(edges, vectors) for vectors in relations[:-1]], quality)


class SFRGCN(RGCN):
    """NeuralKG's R-GCN with the self filter. It adds one parameter: `stack.gate.w`.

    Args:
        args: NeuralKG's arguments, after a sampler has set `num_ent` and `num_rel`. They may also
            hold our options, such as `gate`.

    Raises:
        UserError: If an option is invalid, or `decoder_model` is not supported.
    """

    def __init__(self, args: Namespace) -> None:
        # The installed DGL's block count where possible, so that a stock model's weights load.
        num_blocks = STOCK_BLOCK_COUNT
        if args.emb_dim % num_blocks:
            num_blocks = compute_block_count(args.emb_dim, args.num_rel)
        self.config = config = _resolve_config(args, "RGCN", num_blocks=num_blocks)
        if issubclass(DECODERS[config.model.decoder_model], ConvE):
            raise UserError("NeuralKG's R-GCN sampler does not support ConvE. Use engine native.")
        # `convert_to_native` permutes the channels of blocks, which only these decoders ignore.
        decoder_name = config.model.decoder_model
        if config.model.decomposition == "block" and decoder_name not in ("DistMult", "TransE"):
            raise UserError(
                f"NeuralKG's R-GCN with decomposition block does not support decoder_model "
                f"{decoder_name}. Use decomposition basis, or engine native."
            )
        super().__init__(args)
        self.stack = SelfFilteredStack(
            map(FilteredRelGraphConv, self.RGCN), Gate.from_options(config.model)
        )
        self.decoder = _build_decoder(config, args.num_ent)
        self.quality = config.model.build_quality(0)
        if config.model.init_std is None:
            nn.init.xavier_normal_(self.ent_emb.weight, gain=2**0.5)
        else:
            self.ent_emb.weight.data *= config.model.init_std

    def build_hidden_layer(self, idx: int) -> nn.Module:
        """Return DGL's layer at depth `idx`."""
        config, width = self.config, self.config.model.emb_dim
        regularizer = {
            "block": ("bdd", find_nearest_divisor(width, config.model.num_blocks)),
            "basis": ("basis", config.model.num_bases),
        }[config.model.decomposition]
        activation = F.relu if idx < config.model.num_layers - 1 else None
        sizes = (width, width, self.args.num_rel)
        return RelGraphConv(
            *sizes, *regularizer, activation=activation, dropout=config.model.dropout
        )

    def encode(self, edges: Edges, entities: Tensor) -> EntityScorer:
        """Encode the graph whose node i is entity `entities[i]`."""
        relations = [self.rel_emb] * (len(self.RGCN) + 1)
        state = _encode(self, edges, self.ent_emb(entities.flatten()), relations)
        self.Loss_emb = state = F.dropout(state, self.config.model.encoder_drop, self.training)
        return EntityScorer(self.decoder, self.decoder.encode_tails(state, None), self.rel_emb)

    def forward(
        self, graph: Any, ent: Tensor, rel: Tensor, norm: Tensor, triples: Any, mode: str = "single"
    ) -> Tensor:
        """Return the logits [n, 1] of `triples` [n, 3], whose entities are nodes of `graph`."""
        heads, relations, tails = torch.as_tensor(triples, device=ent.device).unbind(1)
        return self.encode(Edges(graph, rel, norm), ent).score(heads, relations, tails[:, None])

    def get_score(self, batch: Mapping[str, Any], mode: str) -> Tensor:
        """Return the logits [n, N] of a test batch; `mode` is `head_predict` or `tail_predict`."""
        scorer = self.encode(Edges(batch["graph"], batch["rela"], batch["norm"]), batch["entity"])
        return scorer.score(*_get_test_queries(batch, mode, self.args.num_rel).T)


class _OneToAllModel(nn.Module):
    """The interface of NeuralKG's CompGCN: probabilities [n, N] for rows of (entity, relation)."""

    args: Namespace

    def compute_logits(self, edges: Edges, heads: Tensor, relations: Tensor) -> Tensor:
        """Return the logits [n, N] of the tail queries `heads` [n] and `relations` [n]."""
        raise NotImplementedError

    def forward(self, graph: Any, relation: Tensor, norm: Tensor, triples: Tensor) -> Tensor:
        """Return the probabilities [n, N] of the tail queries in the first two columns."""
        return self.compute_logits(
            Edges(graph, relation, norm), triples[:, 0], triples[:, 1]
        ).sigmoid()

    def get_score(self, batch: Mapping[str, Any], mode: str) -> Tensor:
        """Return a test batch's probabilities [n, N]; `mode` is as in `SFRGCN.get_score`."""
        queries = _get_test_queries(batch, mode, self.args.num_rel)
        return self(batch["graph"], batch["rela"], batch["norm"], queries)


class SFCompGCN(_OneToAllModel, CompGCN):
    """NeuralKG's CompGCN at any depth and width, with the self filter.

    Further layers are `GraphCov_1` and so on. Every decoder scores against the encoder's output.

    Args:
        args: As for `SFRGCN`.
    """

    ent_emb: Tensor
    rel_emb: Tensor
    drop: nn.Dropout
    decoder: Decoder

    def __init__(self, args: Namespace) -> None:
        self.config = config = _resolve_config(args, "CompGCN", out_dim=2 * args.emb_dim)
        placeholders = {
            "inp_drop": 0,
            "hid_drop": 0,
            "fet_drop": 0,
            "out_dim": 1,
            "opn": config.model.opn,
        }
        super().__init__(Namespace(**vars(args) | placeholders))
        layers = []
        for depth in range(config.model.num_layers):
            sizes = (config.model.width if depth else config.model.emb_dim, config.model.width)
            layer = CompGCNCov(
                *sizes, torch.tanh, drop_rate=config.model.dropout, opn=config.model.opn
            )
            layer.bn = SharedBatchNorm(config.model.width)
            self.add_module(f"GraphCov_{depth}" if depth else "GraphCov", layer)
            layers.append(layer)
        self._layers = layers
        self.stack = SelfFilteredStack(
            map(FilteredCompGCNCov, layers), Gate.from_options(config.model)
        )
        self.quality = config.model.build_quality(getattr(args, "num_edges", 0))
        self.drop.p = config.model.encoder_drop
        if config.model.init_std is not None:
            nn.init.normal_(self.ent_emb, std=config.model.init_std)
        # The decoder's modules replace NeuralKG's, whose sizes are hard-coded, under their names.
        decoder = self.__dict__["decoder"] = _build_decoder(config, args.num_ent)
        for stock_name, name in CONVE_PARTS.items():
            setattr(
                self, stock_name, getattr(decoder, name) if isinstance(decoder, ConvE) else None
            )

    def compute_logits(self, edges: Edges, heads: Tensor, relations: Tensor) -> Tensor:
        self.decoder.training = self.training
        vectors = [self.rel_emb]
        for layer in self._layers:
            vectors.append(vectors[-1] @ layer.w_rel)
        tails = self.decoder.encode_tails(
            self.drop(_encode(self, edges, self.ent_emb, vectors)), None
        )
        return EntityScorer(self.decoder, tails, vectors[-1]).score(heads, relations)


class SFNBFNet(_OneToAllModel):
    """Our NBFNet, for NeuralKG's `CompGCNSampler` and `CompGCNLitModel`.

    Args:
        args: As for `SFRGCN`.
    """

    def __init__(self, args: Namespace) -> None:
        super().__init__()
        self.args = args
        options = dict(_resolve_config(args, "NBFNet").model)
        self.network = NBFNet(args.num_ent, args.num_rel, **options)

    def compute_logits(self, edges: Edges, heads: Tensor, relations: Tensor) -> Tensor:
        graph, num_relations = _convert_graph(edges), self.args.num_rel
        if self.training:  # Remove the edges that answer the queries, which would leak the labels.
            query_keys = heads * num_relations + relations
            is_answer = torch.isin(graph.source * num_relations + graph.relation, query_keys)
            inverse_keys = (
                graph.target * num_relations + (graph.relation + num_relations // 2) % num_relations
            )
            graph = graph.select_edges(~(is_answer | torch.isin(inverse_keys, query_keys)))
        return self.network.encode(graph).score(heads, relations)
