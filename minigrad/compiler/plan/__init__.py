"""Record the ops of a call, optimise them and replay them. Nothing here knows modules or optimizers."""
