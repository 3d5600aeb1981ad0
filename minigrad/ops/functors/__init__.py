"""Functors: the activations, their base class, and the tracer that turns a `forward` into one kernel."""
