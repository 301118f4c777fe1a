"""Solvers, which compute a decomposition from a dataset in a few passes, and their planner."""
