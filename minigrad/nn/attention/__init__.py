"""Attention with score and mask functions of your own: see `flex_attention`."""
