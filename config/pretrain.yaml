# The weights that the name `pretrained` refers to: neuralkg-sf pretrain --config_path config/pretrain.yaml
graphs: [FB15K237, WN18RR, CoDEx-M]
graph_weights: [2.5, 0.8, 1.5]
max_holdout: 0.45
crawl_rate: 0.2
# FB15K237's own splits hold out whole pairs of entities; those of the others do not.
pair_holdout_rates: [0.4, 0, 0]
# The validation splits of the other known graphs share triples with the zero-shot test sets.
validation_graphs: [WN18RR, UMLS, Kinships]
limit_val_batches: 1
method: sf
train_bs: 16
optimizer: soap
lr: 0.003
warmup_epoch: 0.1
steps_per_epoch: 800
max_epochs: 10
check_per_epoch: 10
