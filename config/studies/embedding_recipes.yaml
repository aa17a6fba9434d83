# The ComplEx recipe for each graph, once.
recipes: config/{dataset_name}/{model_name}.yaml
grids:
  - {dataset_name: [WN18RR, FB15K237], model_name: ComplEx}
