# The recipe of Ordered GNN's authors: 8 layers of 256, up to 2,000 epochs, patience 200.
dataset_name: Chameleon
model_name: OrderedGNN
lr: 0.005
encoder_drop: 0.1
dropout: 0.1
weight_decay: 0.0005
layer_weight_decay: 0.0005
input_layers: 1
share_ordered_gate: false
features: identity
edge_direction: reversed
