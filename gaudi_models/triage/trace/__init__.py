"""What a model holds and computes, tensor by tensor. It needs no reference."""
