"""Tells the owners of workloads about their waste, stops and lost runs."""
