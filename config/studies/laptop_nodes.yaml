# Table 2 for Ordered GNN on the three smallest graphs, over all ten splits.
recipes: config/paper/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [Texas, Wisconsin, Cornell]
    model_name: OrderedGNN
    method: [base, sf]
    split_index: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
