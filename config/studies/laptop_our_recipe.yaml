# Is it the filter? The controls with our R-GCN recipe for WN18RR, narrower and shorter.
recipes: config/WN18RR/RGCN.yaml
options: {emb_dim: 96, num_blocks: 48, max_epochs: 7, check_per_epoch: 7, num_layers: 4}
grids:
  - {method: [base, sf], gate: [learned, random, closed], lr: [0.1, 0.2], seed: [1, 2, 3]}
