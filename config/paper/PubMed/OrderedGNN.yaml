# The recipe of Ordered GNN's authors: 8 layers of 256, up to 2,000 epochs, patience 200.
dataset_name: PubMed
model_name: OrderedGNN
lr: 0.005
encoder_drop: 0.4
dropout: 0
weight_decay: 5.0e-06
layer_weight_decay: 0.05
input_layers: 3
share_ordered_gate: true
