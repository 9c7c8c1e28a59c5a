_target_: softcap.softcap
cap: 50.0
