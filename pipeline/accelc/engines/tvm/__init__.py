"""Apache TVM: compiles a graph to native kernels."""
