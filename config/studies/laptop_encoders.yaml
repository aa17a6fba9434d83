# The filter in the other two encoders, and the paper's Table 4 from the five-layer CompGCN.
recipes: config/WN18RR/{model_name}.yaml
grids:
  - model_name: CompGCN
    method: [base, sf]
    gate: [learned, random, closed]
    num_layers: 5
    emb_dim: 64
    max_epochs: 15
    check_per_epoch: 5
    n3: 0.05
    rm_rate: 1
    weight_decay: 3.0e-6
  - model_name: NBFNet
    method: [base, sf]
    num_layers: 4
    max_epochs: 1
