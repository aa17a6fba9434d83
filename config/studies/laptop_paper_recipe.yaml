# The controls with the paper's loss, negatives, batches, message graph, decoder and schedule.
recipes: config/paper/WN18RR/RGCN.yaml
options:
  emb_dim: 64
  num_blocks: 32
  max_epochs: 50
  check_per_epoch: 50
  encoder_drop: 0
  layer_lr_scale: 0.02
grids:
  - {method: [base, sf], gate: [learned, random, closed], lr: [0.05, 0.1], seed: [1, 2, 3]}
