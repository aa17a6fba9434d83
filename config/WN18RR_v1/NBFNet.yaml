dataset_name: WN18RR_v1
model_name: NBFNet
query_dependent: true
adv_temp: 1.0
train_bs: 64
max_epochs: 4
