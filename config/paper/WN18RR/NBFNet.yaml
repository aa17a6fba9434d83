# The paper's recipe (§4.1.3), and the original model's where the paper is silent. The paper
# searches lr over 0.0001, 0.00035, 0.001 and 0.005, and states neither the winner nor the epochs.
dataset_name: WN18RR
model_name: NBFNet
num_layers: 10
emb_dim: 32
aggregation: pna
gate_unreached: true
message_graph: without_batch
train_bs: 32
max_epochs: 10
check_per_epoch: 1
loss_name: bce
num_neg: 10
lr: 0.005
lr_schedule: linear
