# A W&B sweep: `wandb sweep experiments/wandb_sweep.yaml`, then the `wandb agent` command that it prints.
project: tokattn
method: grid
metric:
  name: last/held_out_loss_nats
  goal: minimize

# Each is a setting, named as on the command line.
parameters:
  attention:
    values: [full, linear]
  train.learning_rate:
    values: [0.001, 0.003, 0.01]

command:
  - ${env}
  - ${interpreter}
  - -m
  - tokattn.run
  - +experiment=train
  - ${args_no_hyphens}
