# The paper's recipe (§4.1.3), and the original model's where the paper is silent. The paper
# searches lr over 0.0001, 0.00035, 0.001 and 0.005, and states neither the winner nor the epochs.
dataset_name: WN18RR
model_name: CompGCN
num_layers: 3
emb_dim: 200
opn: mult
dropout: 0.1
encoder_drop: 0.3
init_std: null
identity_init: false
decoder_model: ConvE
quality_refresh: 50  # The paper's is 1, which scores every triple with ConvE at every step.
n3: 0
message_graph: all
rm_rate: 1
train_bs: 2048
max_epochs: 500
check_per_epoch: 10
loss_name: bce
num_neg: 10
shared_negatives: false
self_negative: false
lr: 0.001
layer_lr_scale: 1
lr_schedule: linear
