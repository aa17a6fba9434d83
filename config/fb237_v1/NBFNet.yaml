dataset_name: fb237_v1
model_name: NBFNet
query_dependent: true
adv_temp: 2.0
message_graph: without_batch
train_bs: 64
max_epochs: 3
