"""Replicas in simulated time: the real scheduler, cache and pacer, with no model behind them."""
