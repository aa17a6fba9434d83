# For a CPU: three layers, and a fraction of one epoch. config/paper/ has the recipe for a GPU.
dataset_name: FB15K237
model_name: NBFNet
num_layers: 3
emb_dim: 32
query_dependent: true
loss_name: sampled_softmax
num_neg: 1024
message_graph: without_pairs
lr: 0.006
train_bs: 32
max_steps: 7500
limit_val_batches: 8
