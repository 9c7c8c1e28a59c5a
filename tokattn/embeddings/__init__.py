"""From text to the vectors that a model is given, and how they are shown."""
