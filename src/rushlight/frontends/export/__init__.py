"""`torch.export` programs. Importing this package imports torch."""

from rushlight.frontends.export.capture import capture, example_inputs
from rushlight.frontends.export.decompose import decompose
from rushlight.frontends.export.prepare import Prepared
from rushlight.frontends.export.signature import Signature, with_flat_results
from rushlight.frontends.export.tensors import as_arrays
from rushlight.frontends.export.tracer import trace_program
