"""From a task's examples to batches: tokenise, plan rows of prefix trees, pack them, stream them."""
