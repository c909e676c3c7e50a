"""Opens onnxruntime sessions with a session's settings."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.config.keys import DEFAULT_PROVIDERS, ONNXRUNTIME
from runtime.config.settings import Config
from runtime.errors import ModelError
from runtime.graph.model import OnnxFile

NAME = ONNXRUNTIME
CPU_PROVIDER = "CPUExecutionProvider"
WEIGHTS_FILE = "optimised-weights.bin"

_LOG_ONLY_FATAL = 4


class Opener:
    def __init__(self, config: Config) -> None:
        self.config = config
        try:
            import onnxruntime
        except ImportError as error:
            raise ModelError("ONNX models need an extra: pip install onnx onnxruntime") from error
        self._library = onnxruntime
        self.is_on_cpu = config.providers == DEFAULT_PROVIDERS
        available = onnxruntime.get_available_providers()
        if missing := [provider for provider in config.providers if provider not in available]:
            raise ModelError(f"this onnxruntime has no {missing[0]}; choose from {', '.join(available)}")

    def properties(self) -> Mapping[str, str]:
        return {NAME: self._library.__version__, "providers": ";".join(self.config.providers)}

    def open(self, file: OnnxFile, *, addition: bytes = b"", save_optimised_as: Path | None = None) -> Any:
        """Return a fully optimised InferenceSession. `addition` is a ModelProto to merge into the file's."""
        if changed := [data.path.name for data in file.data_files if not data.is_unchanged()]:
            raise ModelError(f"{changed[0]} has changed since the model was opened; open it again")
        options = self._options()
        if file.folder:
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path", str(file.folder)
            )
        if save_optimised_as:
            options.optimized_model_filepath = str(save_optimised_as)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", WEIGHTS_FILE
            )
        # Protobuf merges messages that follow one another, so the weights need not be parsed.
        return self._session(file.read() + addition, options)

    def open_kernel(self, path: Path) -> Any:
        """An InferenceSession for one node of an optimised graph."""
        options = self._options()
        options.graph_optimization_level = self._library.GraphOptimizationLevel.ORT_DISABLE_ALL
        # With an arena each, no kernel could reuse the memory that the one before left in the cache.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.intra_op_num_threads = (
            1  # sessions cannot share a pool, so more would be more for each kernel
        )
        return self._session(str(path), options)

    def _options(self) -> Any:
        options = self._library.SessionOptions()
        options.intra_op_num_threads = self.config.threads
        options.log_severity_level = _LOG_ONLY_FATAL  # errors reach the caller as exceptions
        return options

    def _session(self, source: bytes | str, options: Any) -> Any:
        try:
            session = self._library.InferenceSession(source, options, providers=list(self.config.providers))
        except Exception as error:  # onnxruntime's errors derive straight from Exception
            raise ModelError(" ".join(str(error).split())) from error
        session.disable_fallback()
        session._model_bytes = None  # a copy of the weights, which only the fallback needs
        return session
