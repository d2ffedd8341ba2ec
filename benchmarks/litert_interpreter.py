"""LiteRT on a model file, for the harness and for the timed process alike."""

from pathlib import Path

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from benchmarks.problems import Array, ModelProblem


def open_interpreter(path: Path, threads: int, xnnpack: bool = True) -> Interpreter:
    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), num_threads=threads, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    return interpreter


def run_interpreter(interpreter: Interpreter, problem: ModelProblem) -> list[Array]:
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], problem.inputs[details["name"]])
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
