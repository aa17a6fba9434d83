# The paper's recipe (§4.1.3), and the original model's where the paper is silent. The
# initialization, the dropout, the epochs and the embeddings' rate are ours, selected on WN18RR:
# see "The paper's R-GCN recipe" in docs/method.md.
dataset_name: FB15K237
model_name: RGCN
num_layers: 2
emb_dim: 500
num_blocks: 100
dropout: 0
init_std: 0.05
identity_init: true
decoder_model: DistMult
regularization: 1.0e-5
n3: 0
message_graph: half_batch
rm_rate: 1
train_bs: 40000
max_epochs: 40
check_per_epoch: 10
loss_name: bce
num_neg: 10
shared_negatives: false
self_negative: false
lr: 0.05
layer_lr_scale: 0.007 # The layers' rate is 0.00035, one of the paper's four.
lr_schedule: linear
