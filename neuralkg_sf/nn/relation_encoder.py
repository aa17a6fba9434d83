"""Computes relation vectors from statistics, with no weight for any one relation."""

import torch
from torch import Tensor, nn

_MIN_RULE_STRENGTH = 0.01
_STRENGTH_PRIOR = 0.3


def build_mlp(in_dim: int, hidden_dim: int, out_dim: int) -> nn.Sequential:
    """Return a two-layer MLP with a ReLU."""
    return nn.Sequential(nn.Linear(in_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, out_dim))


class RelationEncoder(nn.Module):
    """v_qr = LN(x_qr + MLP([x_qr, a_qr, b_qr, x_qq])), with x_qr = LN(MLP(features(q, r))).

    a_qr is the mean of x_qs over the rules q ← r, s, and b_qr that over the rules q ← s, r. Both
    means are weighted by the rules' strengths.
    """

    def __init__(self, feature_count: int, width: int) -> None:
        super().__init__()
        self.input = nn.Sequential(build_mlp(feature_count, 2 * width, width), nn.LayerNorm(width))
        self.update = build_mlp(4 * width, 2 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(
        self, features: Tensor, queries: Tensor, rule_keys: Tensor, strength: Tensor
    ) -> Tensor:
        """Return v, [Q, R, width].

        Args:
            features: [Q, R, feature_count].
            queries: Each of the Q query relations, [Q].
            rule_keys: (index of q · R + r1) · R + r2 for each rule, [rules].
            strength: [rules].
        """
        vectors, relation_count = self.input(features), features.shape[1]
        is_strong = strength > _MIN_RULE_STRENGTH
        rule_keys, strength = rule_keys[is_strong], strength[is_strong, None]
        first = rule_keys // relation_count
        second = first - first % relation_count + rule_keys % relation_count
        rows, means = vectors.flatten(0, 1), []
        for target, source in ((first, second), (second, first)):
            weighted = rows.index_select(0, source) * strength
            total = torch.zeros_like(rows).index_add(0, target, weighted)
            weight = rows.new_full((len(rows), 1), _STRENGTH_PRIOR).index_add(0, target, strength)
            means.append((total / weight).view_as(vectors))
        own = vectors.take_along_dim(queries[:, None, None], 1).expand_as(vectors)
        return self.norm(vectors + self.update(torch.cat([vectors, *means, own], 2)))
