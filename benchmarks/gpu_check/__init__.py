"""All that one short visit to one GPU should measure. It needs only torch, triton, numpy, numba and pytest."""
