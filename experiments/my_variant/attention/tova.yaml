_target_: tova.tova
budget: 256
