"""The graphs that `torch.compile` captures. Importing this package imports torch."""

from rushlight.frontends.dynamo.functional import through_autograd
from rushlight.frontends.dynamo.partition import Partition
from rushlight.frontends.dynamo.weights import Weight, is_weight, weight_of
