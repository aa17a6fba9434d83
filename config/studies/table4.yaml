# The paper's Table 4: the gates of a five-layer CompGCN.
recipes: config/paper/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [WN18RR, FB15K237]
    model_name: CompGCN
    method: sf
    num_layers: 5
    lr: [0.0001, 0.00035, 0.001, 0.005]
