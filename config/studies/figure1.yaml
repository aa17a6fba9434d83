# The paper's Figure 1: the base R-GCN against depth.
recipes: config/paper/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [WN18RR, FB15K237]
    model_name: RGCN
    method: base
    num_layers: [1, 2, 3, 4, 5]
    layer_lr_scale: [0.002, 0.007, 0.02, 0.1] # With lr 0.05, the paper's four rates.
