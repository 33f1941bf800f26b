"""Accelerators and hosts: how they are arranged, and how arrays are split over them."""
