"""onnxruntime sessions on this provider."""

import ctypes
import json
import os
import weakref
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep import _native
from catlass_ep._base.cache import WEIGHTS_FOLDER_KEY, is_linked_entry, weights_root
from catlass_ep._base.data_hash import check_data_hash
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._base.files import inside
from catlass_ep._provider.backends import python_backend
from catlass_ep._provider.library import FATAL_ONLY
from catlass_ep._provider.machine import default_threads
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.plugin import describe, ep_device
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.rules import check_rules
from catlass_ep._provider.version import FORMAT_KEY, FORMAT_VERSION

# A metadata entry that names a second graph in the same folder, which runs under the same options.
PARTNER_KEY = "catlass_ep.partner_graph"
_PREFIX = "ep.catlassexecutionprovider."
_records: "weakref.WeakKeyDictionary[Any, _native.Record]" = weakref.WeakKeyDictionary()


def _keep_inherited_sessions() -> None:
    """Closing a session waits for its threads. A forked child has none, so it must never close one."""
    for session in _records:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_keep_inherited_sessions)


def quiet_session_options() -> ort.SessionOptions:
    """Errors reach the caller as exceptions, so the log would only repeat them."""
    sess_options = ort.SessionOptions()
    sess_options.log_severity_level = FATAL_ONLY
    return sess_options


def create_session(
    model: Any, options: Options | None = None, sess_options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """Opens a model (a path, serialized bytes or a ModelProto) with this provider ahead of the CPU provider.

    The provider is added to ``sess_options``, so give each session a SessionOptions of its own. The option
    ``threads`` also sizes onnxruntime's pool, unless ``sess_options`` does.
    """
    sess_options = sess_options or ort.SessionOptions()
    session = open_session(model, options, sess_options)
    if isinstance(model, str | os.PathLike):
        check_data_hash(Path(model), session.get_modelmeta().custom_metadata_map)
    checked = checked_options(options)
    if "_may_decline" not in checked:
        _check_rules_of(model, session, checked)
    return session


def _check_rules_of(model: Any, session: ort.InferenceSession, options: dict[str, str]) -> None:
    """A graph's partner is opened only for a rule that has no effect on the graph itself."""
    nodes = node_records(session)
    try:
        check_rules(options, nodes, label_of(model))
    except InputError:
        name = session.get_modelmeta().custom_metadata_map.get(PARTNER_KEY)
        if name is None or not isinstance(model, str | os.PathLike):
            raise
        partner = open_session(inside(Path(model).parent, name), options, quiet_session_options())
        check_rules(options, nodes + node_records(partner), label_of(model))


def open_session(
    model: Any, options: Options | None, sess_options: ort.SessionOptions
) -> ort.InferenceSession:
    """Unlike create_session, accepts rules without effect: most match no node of a model's piece."""
    provider_options = checked_options(options)
    rules = _all_options(provider_options, sess_options)
    device = ep_device()
    source = model_source(model)
    label = label_of(model)
    if sess_options.has_providers():
        raise InputError("sess_options already has a provider; give each session a new SessionOptions")
    threads = rules.get("threads", str(sess_options.intra_op_num_threads or default_threads()))
    provider_options |= checked_options({"threads": threads})
    if not sess_options.intra_op_num_threads:
        sess_options.intra_op_num_threads = int(threads)
    if sess_options.optimized_model_filepath:
        # onnxruntime cannot save a graph in which a plugin has fused nodes.
        provider_options["fuse"] = "0"
    if provider_options.get("pool") == "own":
        sess_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if backend := python_backend(rules):
        backend.connect()
    if "cpu_ep" in rules.values():
        # Imported here, since it loads onnx.
        from catlass_ep._provider.inlining import inline_for_cpu_ep

        source = inline_for_cpu_ep(source, label, rules, provider_options, sess_options)
    if isinstance(source, str) and is_linked_entry(Path(source).parent):
        # Given a path, onnxruntime reads no weights outside that path's folder.
        sess_options.add_session_config_entry(WEIGHTS_FOLDER_KEY, str(weights_root(Path(source))))
        source = Path(source).read_bytes()
    with plain_ort_errors("an option"):
        sess_options.add_provider_for_devices([device], provider_options)
    record = _native.Record()
    try:
        with record, plain_ort_errors(label):
            session = ort.InferenceSession(source, sess_options, enable_fallback=False)
    except InputError as error:
        if isinstance(source, str) and "external" in str(error).lower():
            from catlass_ep._base.graph_files import check_data_files

            check_data_files(Path(source))
        raise
    version = session.get_modelmeta().custom_metadata_map.get(FORMAT_KEY, "1")
    if not version.isdecimal() or int(version) > FORMAT_VERSION:
        raise InputError(
            f"{label} has export format {version}, but the newest known is {FORMAT_VERSION}; upgrade"
        )
    _records[session] = record
    return session


def is_on_cpu(session: ort.InferenceSession) -> bool:
    return configured_option(session.get_session_options(), "backend") in ("", "cpu")


def node_records(session: ort.InferenceSession) -> list[NodeRecord]:
    return [NodeRecord(**node) for node in json.loads(_records[session].read())]


def configured_option(sess_options: ort.SessionOptions, key: str) -> str:
    """The value of an option among the config entries, or an empty string."""
    try:
        return str(sess_options.get_session_config_entry(_PREFIX + key))
    except RuntimeError:
        return ""


def _all_options(provider_options: dict[str, str], sess_options: ort.SessionOptions) -> dict[str, str]:
    """Adds the config entries that Python needs. onnxruntime can look them up, but not list them."""
    keys = ["backend", "threads", *(f"kernel.op.{op['type']}" for op in describe()["ops"])]
    entries = {key: configured_option(sess_options, key) for key in keys}
    return {key: value for key, value in entries.items() if value} | provider_options


def label_of(model: Any) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"


def model_source(model: Any) -> str | bytes:
    if isinstance(model, str | os.PathLike):
        if not Path(model).is_file():
            raise InputError(f"there is no model file at {model}")
        return os.fspath(model)
    if isinstance(model, bytes):
        return model
    if hasattr(model, "SerializeToString"):
        return bytes(model.SerializeToString())
    raise InputError(f"the model is a {type(model).__name__}; give a path, bytes or an onnx.ModelProto")


def step_plan(session: ort.InferenceSession, inputs: list[str], outputs: list[str]) -> _native.StepPlan:
    """The session's kernels as one list that runs without onnxruntime, or a ValueError that says why not."""
    return _native.StepPlan(_records[session], inputs, outputs)
