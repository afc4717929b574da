"""accelc's own kernels, compiled with Apache TVM.

`frontend` turns a graph into the operators of `ops`. A kind of device, such as `cpu`, has a template for each of them,
and `search` picks each template's schedule.
"""
