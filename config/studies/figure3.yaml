# The paper's Figure 3: every method against depth. Its runs are among those of table3.yaml, and
# are not made twice if both studies are given one output_dir.
recipes: config/paper/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [WN18RR, FB15K237]
    model_name: RGCN
    method: [base, dense, fa, ordered, sf]
    num_layers: [1, 2, 3, 4, 5]
    layer_lr_scale: [0.002, 0.007, 0.02, 0.1] # With lr 0.05, the paper's four rates.
  - dataset_name: [WN18RR, FB15K237]
    model_name: CompGCN
    method: [base, dense, fa, ordered, sf]
    num_layers: [1, 2, 3, 4, 5]
    lr: [0.0001, 0.00035, 0.001, 0.005]
