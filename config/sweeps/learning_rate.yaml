# Four learning rates around the 0.1 of the R-GCN recipe for WN18RR.
program: neuralkg_sf
method: grid
metric: {name: Eval|mrr, goal: maximize}
parameters:
  lr: {values: [0.01, 0.03, 0.1, 0.3]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - --load_config
  - --config_path=config/WN18RR/RGCN.yaml
  - ${args}
