# The random and closed gates beside Table 2's runs on the three smallest graphs.
recipes: config/paper/{dataset_name}/OrderedGNN.yaml
grids:
  - &ordered
    dataset_name: [Texas, Wisconsin, Cornell]
    model_name: OrderedGNN
    method: [base, sf]
    gate: [learned, random, closed]
    split_index: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  - <<: *ordered
    model_name: [GAT, GraphSAGE]
    lr: 0.001
    weight_decay: 0.0005
    layer_weight_decay: 0.05
