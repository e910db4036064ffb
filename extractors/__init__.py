"""One file per encoder family, and the handling of weights. Tensors in, tensors out."""
