"""ConvE."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neuralkg_sf.config.sections import DropoutRate, PositiveInt, Section, option
from neuralkg_sf.nn.decoders.base import Decoder, Tails, register_decoder
from neuralkg_sf.nn.norm import SharedBatchNorm
from neuralkg_sf.nn.stack import select_rows
from neuralkg_sf.ops.dropout import dropout
from neuralkg_sf.ops.linear import linear


@register_decoder("ConvE")
class ConvE(Decoder):
    """relu(BN(W · relu(BN(conv(BN([h; r])))))) · t + b_t (Dettmers et al. 2018).

    [h; r] is reshaped row by row to a square image, padded with zeros if 2d is not a square. The
    feature maps are the largest tensor in training, so their BatchNorm and dropout are folded
    into the filters.
    """

    class Options(Section):
        conv_filters: PositiveInt = option(200, "Number of filters.")
        conv_kernel: PositiveInt = option(7, "Height and width of a filter.")
        fet_drop: DropoutRate = option(0.2, "Dropout on the feature maps.")
        hid_drop: DropoutRate = option(0.3, "Dropout on the hidden layer.")

    query_chunk_size = 256
    is_interleaved = False

    def __init__(self, num_entities: int, width: int, **options: Any) -> None:
        super().__init__(num_entities, width, **options)
        self.side = math.ceil(math.sqrt(2 * width))
        num_filters = self.options.conv_filters
        kernel_size = min(self.options.conv_kernel, self.side)
        self.input_norm = SharedBatchNorm(1)
        self.conv = nn.Conv2d(1, num_filters, kernel_size, bias=False)
        self.feature_norm = SharedBatchNorm(num_filters)
        self.project = nn.Linear(num_filters * (self.side - kernel_size + 1) ** 2, width)
        self.hidden_norm = SharedBatchNorm(width)
        self.bias = None if self.is_interleaved else nn.Parameter(torch.zeros(num_entities))

    def encode_query(self, heads: Tensor, relations: Tensor, frozen: bool = False) -> Tensor:
        training, rate = self.training and not frozen, self.options.hid_drop
        pixels = torch.stack([heads, relations], dim=2 if self.is_interleaved else 1).flatten(1)
        pixels = F.pad(pixels, (0, self.side**2 - 2 * heads.shape[1]))
        pixels = self.input_norm.fit(pixels.view(-1, 1), frozen)(pixels)
        filters = self._fold_filters(pixels, training)
        # In chunks, so that the gradients of all feature maps never exist at once.
        chunks = pixels.split(self.get_chunk_size(pixels.device))
        hidden = torch.cat([self._compute_hidden(chunk, filters, training) for chunk in chunks])
        hidden = F.dropout(hidden, rate, training and not self.is_interleaved)
        hidden = self.hidden_norm.fit(hidden, frozen)(hidden).relu_()
        return F.dropout(hidden, rate, training and self.is_interleaved)

    def encode_tails(self, states: Tensor, entities: Tensor | None) -> Tails:
        return Tails(states, None if self.bias is None else select_rows(self.bias, entities))

    def _compute_hidden(self, pixels: Tensor, filters: Tensor, training: bool) -> Tensor:
        """W · relu(feature maps): [Q, side²] → [Q, d]."""
        query_filters, rate = filters.expand(len(pixels), -1, -1), self.options.fet_drop
        if training and not self.is_interleaved:
            query_filters = filters * F.dropout(torch.ones_like(query_filters[..., :1]), rate)
        patches = F.pad(self._extract_patches(pixels), (0, 0, 0, 1), value=1)
        features = torch.bmm(query_filters, patches).relu_().flatten(1)
        features = dropout(features, rate, training and self.is_interleaved)
        return linear(features, self.project.weight.T, self.project.bias)

    def _extract_patches(self, pixels: Tensor) -> Tensor:
        """[Q, side²] → [Q, kernel², output positions]."""
        size = self.side - self.conv.kernel_size[0] + 1
        windows = pixels.view(-1, self.side, self.side).unfold(1, size, 1).unfold(2, size, 1)
        return windows.flatten(3).flatten(1, 2)

    def _fold_filters(self, pixels: Tensor, training: bool) -> Tensor:
        """Fold BatchNorm into the filters: [filters, kernel² + 1], with the bias last.

        The moments of the feature maps follow from those of the pixels.
        """
        filters = self.conv.weight.flatten(1)
        pixel_index = self._extract_patches(torch.arange(self.side**2, device=pixels.device))[0]
        if training and (count := len(pixels) * pixel_index.shape[1]) > 1:
            mean = filters @ pixels.mean(0)[pixel_index].mean(1)
            pairs = (pixel_index[:, None] * self.side**2 + pixel_index).flatten()
            products = (pixels.T @ pixels).flatten().index_select(0, pairs)
            moments = products.view(len(pixel_index), len(pixel_index), -1).sum(2) / count
            variance = ((filters @ moments * filters).sum(1) - mean.square()).clamp(min=0)
            self.feature_norm.update_running_moments(mean, variance, count)
        else:
            mean, variance = self.feature_norm.get_running_moments()
        scale, shift = self.feature_norm.compute_affine(mean, variance)
        return torch.cat([filters * scale[:, None], shift[:, None]], dim=1)


class InterleavedConvE(ConvE):
    """SE-GNN's variant of ConvE.

    It interleaves h and r, drops single features instead of whole maps, drops hidden units after
    the ReLU, and has no b_t.
    """

    is_interleaved = True
