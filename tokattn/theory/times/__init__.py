"""Predicted times: of a kernel, of a pass through a model, and of a server."""
