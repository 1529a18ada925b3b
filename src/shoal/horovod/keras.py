"""`horovod.keras`, which since Keras 3 is the same as `horovod.tensorflow.keras`."""

import sys

from shoal.horovod.tensorflow import keras

sys.modules[__name__] = keras
for _part in (keras.callbacks, keras.elastic):
    sys.modules[f"{__name__}.{_part.__name__.rpartition('.')[2]}"] = _part
