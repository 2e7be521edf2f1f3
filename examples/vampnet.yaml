# python vampnet_cli.py fit --config vampnet.yaml --data.folder DATA
seed_everything: 0
model:
  class_path: vampnet.VAMPnet
  init_args:
    marked: false # --model.marked true ends the warning
data:
  class_path: vampnet.LaggedFrames
  init_args:
    batch_size: 2000
precision_guard:
  policy: auto
  on_divergence: auto
trainer:
  devices: 1
  max_steps: 200
  check_val_every_n_epoch: 10
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
