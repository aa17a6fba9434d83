# The paper's Table 3, whose depths and rates are chosen from these runs.
recipes: config/paper/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [WN18RR, FB15K237]
    model_name: RGCN
    method: [base, dense, fa, ordered, sf]
    num_layers: [1, 2, 3, 4, 5]
    layer_lr_scale: [0.002, 0.007, 0.02, 0.1] # With lr 0.05, the paper's four rates.
  - &tables
    dataset_name: [WN18RR, FB15K237]
    model_name: CompGCN
    method: [base, dense, fa, ordered, sf]
    num_layers: [1, 2, 3, 4, 5]
    lr: [0.0001, 0.00035, 0.001, 0.005]
  - <<: *tables
    model_name: NBFNet
    num_layers: [2, 4, 6, 8, 10]
