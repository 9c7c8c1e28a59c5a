# @package _global_
_target_: tokattn.experiments.compare.EXPERIMENT
about: Several result folders, or a multirun's jobs, as ratios to the first; or one folder, redrawn

folders: []       # runs' folders, or a multirun's; the first run is the baseline
quantities: null  # columns to compare; null: the main ones that the folders share
