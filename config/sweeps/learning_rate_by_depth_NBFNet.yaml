# The paper's four learning rates at each of its depths for NBFNet.
program: neuralkg_sf
method: grid
metric: {name: Eval|mrr, goal: maximize}
parameters:
  lr: {values: [0.0001, 0.00035, 0.001, 0.005]}
  num_layers: {values: [2, 4, 6, 8, 10]}
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - --load_config
  - --config_path=config/WN18RR/NBFNet.yaml
  - ${args}
