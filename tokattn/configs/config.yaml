defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

wandb:
  mode: ${oc.env:WANDB_MODE,null}  # offline, online or disabled; null: offline, but online under a W&B agent
  project: ${oc.env:WANDB_PROJECT,tokattn}
  entity: null
  group: null
  public_names: []  # names of your own models, variants and experiments that may be sent

hydra:
  job:
    name: tokattn
  # Hydra would overwrite its copy of the config before a run could refuse changed settings.
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  help:
    template: |
      python -m tokattn.run +experiment=NAME [setting=value ...]

      Without arguments it lists the experiments. Add --help after an experiment to see its settings.

      == Groups (group=option) ==

      $APP_CONFIG_GROUPS
      == Settings ==

      $CONFIG
