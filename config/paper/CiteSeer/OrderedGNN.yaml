# The recipe of Ordered GNN's authors: 8 layers of 256, up to 2,000 epochs, patience 200.
dataset_name: CiteSeer
model_name: OrderedGNN
lr: 0.001
encoder_drop: 0.4
dropout: 0
weight_decay: 5.0e-08
layer_weight_decay: 0.0005
input_layers: 2
share_ordered_gate: false
