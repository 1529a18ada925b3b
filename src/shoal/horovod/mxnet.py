"""`horovod.mxnet` is refused."""

raise ImportError(
    "Shoal does not run MXNet, which has been retired; port the program to horovod.torch or "
    "horovod.tensorflow"
)
