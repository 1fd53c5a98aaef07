"""Prints the seconds that ONNX Runtime takes for a model that models.py has exported."""

import os
import sys

import numpy as np
import onnxruntime
from turns import median_time

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = os.process_cpu_count()
session = onnxruntime.InferenceSession(f"{sys.argv[1]}.onnx", options)
with np.load(f"{sys.argv[1]}.npz") as file:
    batch = {x.name: file[x.name] for x in session.get_inputs()}
print(min(median_time(lambda: session.run(None, batch), count=1) for _ in range(2)))
