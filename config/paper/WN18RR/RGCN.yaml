# The paper's recipe (§4.1.3), and the original model's where the paper is silent. The paper
# searches lr over 0.0001, 0.00035, 0.001 and 0.005, and states neither the winner nor the epochs.
dataset_name: WN18RR
model_name: RGCN
num_layers: 4
emb_dim: 300
num_blocks: 100
dropout: 0.2
init_std: 1.0
identity_init: false
decoder_model: DistMult
regularization: 1.0e-5
n3: 0
message_graph: half_batch
rm_rate: 1
train_bs: 10000
max_epochs: 2000
check_per_epoch: 50
loss_name: bce
num_neg: 10
shared_negatives: false
self_negative: false
lr: 0.005
layer_lr_scale: 1
lr_schedule: linear
