"""Export an encoder to ONNX, and quantize it so that no sentence depends on its neighbours."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from sdoh_ray.models.network import load_network


def export(model: Path, folder: Path) -> None:
    network = load_network(model)
    network.transformer.set_attn_implementation("eager")  # traces to fewer operators
    inputs = {"ids": torch.full((2, 9), 4)}
    if network.feature_width:
        inputs["features"] = torch.zeros(2, 9, network.feature_width)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (inputs["ids"], None, inputs.get("features")),
            folder / "fp32.onnx",
            input_names=list(inputs),
            dynamic_axes={name: {0: "windows", 1: "tokens"} for name in inputs},
            opset_version=20,
            dynamo=False,  # the tracer exports in a quarter of the time, to a faster graph
        )
    onnx.save(quantize(onnx.load(folder / "fp32.onnx")), folder / "int8.onnx")


def quantize(model: onnx.ModelProto) -> onnx.ModelProto:
    """Turn each product with a weight matrix into int8, with a scale per token and per output.

    ONNX Runtime's own dynamic quantization takes one scale from the whole batch. That is no faster,
    has twice the error, and lets a sentence's neighbours change its answer.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    added = {
        "last": np.array([-1]),
        "one": np.array(1, "f"),
        "step": np.array(1 / 127, "f"),
        "zero": np.array(128, "B"),
    }
    nodes, quantized = [], set()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in constants:
            nodes.append(node)
            continue
        (x, w), (y,) = node.input, node.output
        added[f"{w}.int8"], added[f"{w}.scale"] = _quantize_weights(numpy_helper.to_array(constants[w]))
        if x not in quantized:
            quantized.add(x)
            nodes += _quantize_tokens(x)
        operands = [f"{x}.int8", f"{w}.int8", "one", f"{w}.scale", "zero"]
        nodes += [
            helper.make_node("MatMulIntegerToFloat", operands, [f"{y}.unit"], domain="com.microsoft"),
            helper.make_node("Mul", [f"{y}.unit", f"{x}.scale"], [y]),
        ]
    used = {name for node in nodes for name in node.input}
    tensors = [tensor for name, tensor in constants.items() if name in used]
    tensors += [numpy_helper.from_array(array, name) for name, array in added.items()]
    return helper.make_model(
        helper.make_graph(nodes, graph.name, graph.input, graph.output, tensors),
        opset_imports=[*model.opset_import, helper.make_opsetid("com.microsoft", 1)],
        ir_version=model.ir_version,
    )


def _quantize_tokens(x: str) -> list[onnx.NodeProto]:
    """Nodes that make `x.int8` and `x.scale`. A scale per token needs the tokens in rows."""
    steps: list[tuple[str, list[str], str, dict]] = [
        ("Abs", [x], "abs", {}),
        ("ReduceMax", [f"{x}.abs", "last"], "peak", {}),
        ("Mul", [f"{x}.peak", "step"], "scale", {}),
        ("Reshape", [f"{x}.scale", "last"], "scales", {}),
        ("Shape", [f"{x}.scales"], "count", {}),
        ("Expand", ["zero", f"{x}.count"], "zeros", {}),
        ("Flatten", [x], "rows", {"axis": -1}),
        ("QuantizeLinear", [f"{x}.rows", f"{x}.scales", f"{x}.zeros"], "int8_rows", {"axis": 0}),
        ("Shape", [x], "shape", {}),
        ("Reshape", [f"{x}.int8_rows", f"{x}.shape"], "int8", {}),
    ]
    return [helper.make_node(kind, inputs, [f"{x}.{output}"], **options) for kind, inputs, output, options in steps]


def _quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # CPUs without VNNI add two neighbouring products in 16 bits. Bounding each pair's sum avoids overflow.
    pairs = np.add.reduceat(np.abs(weights), np.arange(0, len(weights), 2))
    scale = np.maximum(pairs.max(axis=0) / 127, 1e-12).astype(np.float32)
    return np.round(weights / scale).astype(np.int8), scale
