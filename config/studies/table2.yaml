# The paper's Table 2. It gives no recipe for GAT and GraphSAGE, so they take the rest of Ordered
# GNN's for the same graph. Its rate and decay do not suit them; their layers' decay is chosen on
# validation.
recipes: config/paper/{dataset_name}/OrderedGNN.yaml
grids:
  - &ordered
    dataset_name: [Texas, Wisconsin, Cornell, Actor, Squirrel, Chameleon, CiteSeer, PubMed, Cora]
    model_name: OrderedGNN
    method: [base, sf]
    split_index: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
  - <<: *ordered
    model_name: [GAT, GraphSAGE]
    lr: 0.001
    weight_decay: 0.0005
    layer_weight_decay: [0.0005, 0.05]
