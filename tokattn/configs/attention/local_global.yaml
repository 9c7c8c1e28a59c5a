# A pattern that repeats down the layers. Other settings go to the variants that have them.
layers: [sliding, full]
