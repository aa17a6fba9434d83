# The filter against depth. Our R-GCN recipe for WN18RR, narrower and shorter.
recipes: config/WN18RR/RGCN.yaml
options: {emb_dim: 96, num_blocks: 48, max_epochs: 7, check_per_epoch: 7}
grids:
  - {method: [base, sf], gate: [learned, threshold, random, closed], num_layers: 5, seed: [1, 2, 3]}
  - {method: base, num_layers: 1, seed: [2, 3]}
  - {method: [base, sf, dense, fa], gate: learned, num_layers: [2, 3, 4, 5], seed: 1}
  # With one layer, sf and dense are the base model.
  - {method: [base, fa], num_layers: 1, seed: 1}
  # Its LayerNorm does not suit the recipe. These are the best of four settings on validation.
  - {method: ordered, num_layers: [1, 2, 3, 4, 5], seed: 1, n3: 0, lr: 0.3, layer_lr_scale: 0.02}
