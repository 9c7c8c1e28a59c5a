"""From settings to points, from points to rows, and from rows to a folder."""
