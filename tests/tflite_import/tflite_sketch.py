"""Writes small TFLite models with LiteRT's own schema, and runs them in LiteRT."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import upfold

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
RELU, RELU6 = schema.ActivationFunctionType.RELU, schema.ActivationFunctionType.RELU6
STEPS_IN_16_BITS = 4  # LiteRT interpolates functions from tables, and has multipliers of only 16 bits


@dataclass(frozen=True)
class Tensor:
    index: int


class Sketch:
    """Tensors have the type `dtype` unless told otherwise. Quantized, they span about -`reach` to `reach`."""

    def __init__(self, dtype="float32"):
        self.dtype = np.dtype(dtype)
        self.graph = schema.SubGraphT(tensors=[], operators=[], inputs=[], outputs=[])
        self.model = schema.ModelT(3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.random = np.random.default_rng(0)
        self.inputs = []

    def __getitem__(self, tensor):
        return self.graph.tensors[tensor.index]

    def subgraph(self):
        """A sketch of one more subgraph of the model, and its number."""
        inner = Sketch(self.dtype)
        inner.model, inner.random = self.model, self.random
        self.model.subgraphs.append(inner.graph)
        return inner, len(self.model.subgraphs) - 1

    def tensor(self, shape, dtype=None, reach=3.0, scale=None, zero=-9, axis=0):
        """`scale` and `zero` are for int8. For uint8 the zero is moved up, and for int16 the scale down."""
        dtype, index = np.dtype(dtype or self.dtype), len(self.graph.tensors)
        kind = getattr(schema.TensorType, dtype.name.upper())
        tensor = schema.TensorT(shape=list(shape), type=kind, name=f"t{index}")
        if dtype in (np.int8, np.uint8):
            scales = np.atleast_1d(reach / 128 if scale is None else scale).tolist()
            zeros = [zero + 128 * (dtype == np.uint8)] * len(scales)
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        elif dtype == np.int16:
            tensor.quantization = schema.QuantizationParametersT(
                scale=[reach / 2**15 if scale is None else scale / 128], zeroPoint=[0]
            )
        self.graph.tensors.append(tensor)
        return Tensor(index)

    def values(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            return self.random.standard_normal(shape).astype(dtype)
        return self.random.integers(0, {"bool": 2, "int16": 2**16}.get(dtype.name, 256), shape).astype(dtype)

    def input(self, *shape, values=None, **encoding):
        values = self.values(shape) if values is None else values
        tensor = self.tensor(values.shape, values.dtype, **encoding)
        self.graph.inputs.append(tensor.index)
        self.inputs.append(values)
        return tensor

    def free(self, tensor, *axes):
        """Marks sizes of an input as free."""
        self[tensor].shapeSignature = [-1 if a in axes else n for a, n in enumerate(self[tensor].shape)]
        return tensor

    def constant(self, values, **encoding):
        """Lists and numbers become int32."""
        values = values if isinstance(values, np.ndarray) else np.array(values, np.int32)
        tensor = self.tensor(values.shape, values.dtype, **encoding)
        self[tensor].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return tensor

    def sparse_constant(self):
        """Of shape (4, 9), with half of its six blocks stored."""
        sparse = self.constant(self.values(3 * 2 * 3))
        self[sparse].shape = [4, 9]
        levels = [sparse_level(2), sparse_level(3, [0, 2, 3], [0, 2, 1]), sparse_level(2), sparse_level(3)]
        self[sparse].sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels)
        return sparse

    def weights(self, x, shape, axis=0):
        """A weight and a bias: for int8 with a scale for each output, and for uint8 with a zero point."""
        outputs, spread = shape[axis], (shape[axis] / np.prod(shape)) ** 0.5
        if self.dtype.kind == "f":
            weight = self.values(shape) * np.float32(spread)
            return self.constant(weight), self.constant(self.values(outputs))
        signed = self.dtype.kind == "i"
        scales = spread / 100 * (self.random.uniform(0.5, 1.5, outputs) if signed else np.ones(1))
        values = self.values(shape, "int8" if signed else "uint8").clip(-127, None)
        weight = self.constant(values, scale=scales, zero=0 if signed else 5, axis=axis)
        bias = self.constant(self.random.integers(-3000, 3000, outputs, f"i{4 * self.dtype.itemsize}"))
        self[bias].quantization = schema.QuantizationParametersT(
            scale=(scales * self[x].quantization.scale[0]).tolist(), zeroPoint=[0] * len(scales)
        )
        return weight, bias

    def apply(self, name, inputs, output, options=None, custom=None):
        """`output` is a shape, a tensor or a list of tensors. `options` is a schema name, then its fields."""
        output = self.tensor(output) if isinstance(output, tuple) else output
        tensors = [it if it is None or isinstance(it, Tensor) else self.constant(it) for it in inputs]
        operator = schema.OperatorT(
            len(self.model.operatorCodes),
            [it.index if it else -1 for it in tensors],
            [it.index for it in (output if isinstance(output, list) else [output])],
        )
        if options and hasattr(schema.BuiltinOptions2, f"{options[0]}Options"):
            operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{options[0]}Options")
            operator.builtinOptions2 = getattr(schema, f"{options[0]}OptionsT")(**options[1])
        elif options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options[0]}Options")
            operator.builtinOptions = getattr(schema, f"{options[0]}OptionsT")(**options[1])
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom_name = name if code == schema.BuiltinOperator.CUSTOM else None
        operator.customOptions = custom and list(custom)
        version = 2 if name == "BROADCAST_TO" else 1  # the oldest that LiteRT has
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom_name, version, code))
        self.graph.operators.append(operator)
        self.graph.outputs = list(operator.outputs)
        return output

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def check(self, steps=1, kernels="BUILTIN_REF"):
        """upfold must match LiteRT: floats to 1e-5, quantized values within `steps`, the rest exactly."""
        data = self.bytes()
        model = upfold.load(data)
        results = model.run({info.name: x for info, x in zip(model.inputs, self.inputs, strict=True)})
        for info, expected in zip(model.outputs, run_litert(data, self.inputs, kernels), strict=True):
            y = results[info.name]
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
            assert info.fits(y.shape) and info.dtype == y.dtype
            assert expected.size == 1 or expected.min() < expected.max(), "this result shows nothing"
            if y.dtype.kind == "f":
                assert relative_error(y, expected) <= 1e-5
            else:
                assert np.abs(y.astype(int) - expected).max() <= (
                    steps if y.itemsize <= 2 and y.dtype != bool else 0
                )


def sparse_level(size, segments=None, indices=None):
    if segments is None:
        return schema.DimensionMetadataT(denseSize=size)
    return schema.DimensionMetadataT(
        1, 0, 1, schema.Int32VectorT(values=segments), 3, schema.Uint8VectorT(values=indices)
    )


def run_litert(data, inputs, kernels="AUTO"):
    """AUTO uses XNNPACK; BUILTIN_WITHOUT_DEFAULT_DELEGATES and BUILTIN_REF are LiteRT's own kernels."""
    interpreter = Interpreter(
        model_content=data, num_threads=1, experimental_op_resolver_type=OpResolverType[kernels]
    )
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        if x.shape != tuple(details["shape"]):
            interpreter.resize_tensor_input(details["index"], x.shape, strict=True)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def relative_error(y, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)
