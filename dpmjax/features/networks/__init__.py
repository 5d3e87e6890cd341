"""Frozen, pretrained networks as features."""
