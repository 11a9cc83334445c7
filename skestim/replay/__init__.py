"""Record the kernels that a step runs, and replay them without Python or autograd in between."""
