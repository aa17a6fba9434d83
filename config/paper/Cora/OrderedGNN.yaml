# The recipe of Ordered GNN's authors: 8 layers of 256, up to 2,000 epochs, patience 200.
dataset_name: Cora
model_name: OrderedGNN
lr: 0.005
encoder_drop: 0.1
dropout: 0.2
weight_decay: 5.0e-06
layer_weight_decay: 5.0e-06
input_layers: 1
share_ordered_gate: false
