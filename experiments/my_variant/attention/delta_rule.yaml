_target_: delta_rule.DeltaRule
rate: 0.5
