# Our recipe for each graph and model, once.
recipes: config/{dataset_name}/{model_name}.yaml
grids:
  - dataset_name: [WN18RR, FB15K237]
    model_name: [RGCN, CompGCN, NBFNet]
  - dataset_name: [WN18RR_v1, fb237_v1]
    model_name: NBFNet
