dataset_name: demo
model_name: NBFNet
num_layers: 4
