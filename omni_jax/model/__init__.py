"""The network as NNX modules. No I/O."""
