# Table 3, Figures 1 and 3 and Table 4 in small, with three seeds and the random gate as a control.
options:
  emb_dim: 32
  num_blocks: 8
  identity_init: false
  dropout: 0.2
  decoder_model: DistMult
  n3: 0
  rm_rate: 1
  layer_lr_scale: 1
  train_bs: 1024
  max_epochs: 8
  check_per_epoch: 4
grids:
  - dataset_name: UMLS
    model_name: RGCN
    method: [base, dense, fa, ordered, sf]
    gate: [learned, random]
    num_layers: [2, 3, 5]
    lr: [0.01, 0.03]
    seed: [1, 2, 3]
