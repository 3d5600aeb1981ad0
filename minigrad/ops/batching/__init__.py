"""What `vmap` needs of ops: tensors that stand for one example, and the rule for each op on a whole batch."""
