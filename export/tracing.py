"""Exports a torch module to ONNX. Tracing takes seconds, so a repeated export only replaces the weights."""

import logging
import threading
import warnings
from collections.abc import Mapping
from itertools import chain

import onnx
import onnxscript.optimizer
import torch
from tqdm import tqdm

from nextpick.errors import ReleaseRejected

OPSET = 20

# Tracing creates a disabled tqdm bar. Its default lock is a semaphore, which Python reports as leaked at exit.
tqdm.set_lock(threading.RLock())

# By graph name: the cache key of the last trace, and its serialized graph without weights.
_trace_cache: dict[str, tuple[str, bytes]] = {}


def export_to_onnx(
    name: str,
    module: torch.nn.Module,
    example_inputs: dict[str, torch.Tensor],
    output_names: list[str],
    dynamic_axes: Mapping[str, str] = {},
    unused_buffer: str = "",
) -> onnx.ModelProto:
    """Export `module` with a dynamic batch axis. `dynamic_axes` names the second axis of inputs where it varies too.

    The graph does not contain the buffer named `unused_buffer`, so a change of its shape needs no new trace.
    """
    weights = dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))
    shapes = [(key, tensor.shape) for key, tensor in (weights | example_inputs).items() if key != unused_buffer]
    cache_key = repr([list(map(_get_constants, module.modules())), shapes])
    cached_key, graph = _trace_cache.get(name, ("", b""))
    if cached_key != cache_key:
        try:
            traced = _trace_module(module, example_inputs, output_names, dynamic_axes)
        except torch.onnx.OnnxExporterError as error:
            # The exporter's own message is a page of advice on reporting a bug to torch.
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ReleaseRejected(
                f"{name} cannot be exported to ONNX; it must not branch on the values or sizes of its inputs: {cause}"
            ) from error
        for initializer in traced.graph.initializer:
            if initializer.name in weights:
                initializer.ClearField("raw_data")
        graph = traced.SerializeToString()
        _trace_cache[name] = cache_key, graph
    model = onnx.load_from_string(graph)
    for initializer in model.graph.initializer:
        if initializer.name in weights:
            values = weights[initializer.name].detach().cpu().numpy()
            initializer.CopyFrom(onnx.numpy_helper.from_array(values, initializer.name))
    return onnxscript.optimizer.optimize(model)


def get_qualified_name(model: torch.nn.Module) -> str:
    """Return a graph name for `model` that a class of the same name in another module does not share."""
    return f"{type(model).__module__}:{type(model).__qualname__}"


def _get_constants(module: torch.nn.Module) -> dict[str, object]:
    """Return the attributes of `module` whose values a trace embeds in the graph."""
    numbers = {name: value for name, value in vars(module).items() if isinstance(value, int | float)}
    return {"config": getattr(module, "config", None), **numbers}


def _trace_module(
    module: torch.nn.Module, inputs: dict[str, torch.Tensor], output_names: list[str], dynamic_axes: Mapping[str, str]
) -> onnx.ModelProto:
    shapes = [{0: "batch"} | ({1: dynamic_axes[name]} if name in dynamic_axes else {}) for name in inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=shapes,
            opset_version=OPSET,
            optimize=False,  # Constant folding would merge weights, which could then not be replaced.
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # These are stack traces, which contain the trainer's file paths.
    return model
