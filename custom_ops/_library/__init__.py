"""The general operators: matrix products, convolution, attention, quantizers and layouts."""
