"""Imported once by the fork server that starts the tests' workers, which then skip a second of start-up each."""

import numpy as np

import pocketdqn.envs.vector
import pocketdqn.evaluation.episode  # noqa: F401
from pocketdqn.kernels.resize import resize_area

resize_area(np.zeros((2, 2), np.uint8), 1)  # initializes numba
