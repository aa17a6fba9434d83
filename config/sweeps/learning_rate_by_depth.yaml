# The same four learning rates at each of the paper's depths for R-GCN.
program: neuralkg_sf
method: grid
metric: {name: Eval|mrr, goal: maximize}
parameters:
  lr: {values: [0.01, 0.03, 0.1, 0.3]}
  num_layers: {values: [1, 2, 3, 4, 5]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - --load_config
  - --config_path=config/WN18RR/RGCN.yaml
  - ${args}
