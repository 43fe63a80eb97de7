"""The codec of each kind of object, and the encoder and restorer that use them."""

from __future__ import annotations

from ..graph.encoder import Encoder, IteratorPositions, Save
from ..graph.graph import Graph
from ..graph.report import ResumeReport
from ..graph.restorer import Restore, Restorer
from ..object_registry import ObjectRegistry
from ..objects.kinds import Kind
from . import array, container, function, instance, iterator, simple, stream, tensor

_CODECS: dict[Kind, tuple[Save, Restore]] = {
    Kind.SCALAR: (simple.save_value, simple.restore_value),  # a text that is too long for the table
    Kind.VALUE: (simple.save_value, simple.restore_value),
    Kind.RANDOM: (simple.save_random, simple.restore_random),
    Kind.IGNORED: (simple.save_ignored, simple.restore_ignored),
    Kind.TENSOR: (tensor.save_tensor, tensor.restore_tensor),
    Kind.ARRAY: (array.save_array, array.restore_array),
    Kind.TABLE: (array.save_table, array.restore_table),
    Kind.SEQUENCE: (container.save_sequence, container.restore_sequence),
    Kind.MAPPING: (container.save_mapping, container.restore_mapping),
    Kind.MODULE: (instance.save_module, instance.restore_module),
    Kind.PROTOCOL: (instance.save_protocol, instance.restore_protocol),
    Kind.INSTANCE: (instance.save_instance, instance.restore_instance),
    Kind.OPAQUE: (instance.save_opaque, instance.restore_opaque),
    Kind.CODE: (function.save_code, function.restore_code),
    Kind.ITERATOR: (iterator.save_iterator, iterator.restore_iterator),
    Kind.FILE: (stream.save_file, stream.restore_file),
}
_SAVE = {kind: save for kind, (save, _) in _CODECS.items()}
# The encoder writes these two by itself, for an object of any kind.
_RESTORE: dict[str, Restore] = {"input": simple.restore_input, "member": container.restore_member}
_RESTORE |= {kind: restore for kind, (_, restore) in _CODECS.items()}


def new_encoder(registry: ObjectRegistry, positions: IteratorPositions | None = None) -> Encoder:
    return Encoder(registry, _SAVE, positions)


def new_restorer(graph: Graph, registry: ObjectRegistry, report: ResumeReport) -> Restorer:
    return Restorer(graph, registry, report, _SAVE, _RESTORE)
