"""What differs by device: its description, its memory readings, its cores and its matmuls."""
