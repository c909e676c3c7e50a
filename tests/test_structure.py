"""The rules that keep the four packages apart. Each checker is also shown to fail on a planted tree."""

import ast
import graphlib
import importlib
import re
import sys
from importlib.util import resolve_name
from itertools import accumulate

import pytest

from tests.conftest import ROOT

LAYERS = "instrument", "sinks", "runtime", "optap"
RUNTIME_LEVELS = (
    "config",
    "model",
    "inputs",
    "plans",
    "stepwise",
    "engines",
    "serving",
    "session tap",
    "quantization training comparing",
    "tuning",
)
"""The parts of `runtime`, the lowest first. None imports one that comes later."""
NAMED_TUPLE_MEMBERS = "_asdict", "_fields", "_make", "_replace"

EXPORTS = {
    "instrument": """DECODE PREFILL Load
        COSTLY_TYPES Request current_request request are_requests_followed carried follow_requests
        Budget BufferedProfiler Bus CostKey CostSink Elapsed EndReason Event EventSink EventType
        Every Extremes FlightRecorder FloatBlock InputSink Interval LAUNCH_SUFFIX LatencyRecord MinMaxRecorder
        ModelInfo NonFiniteWatch Observer OperatorInfo OptapError Probability Probe ProfileObserver Publisher
        RANGES_CATEGORY RUN_TAG RangeSink RangeWatch Reading RequestFacts Run RunRecord Runs SUBGRAPH_TAG
        Sampler ScopedDelegateOperatorProfile ScopedOperatorProfile ScopedProfile
        ScopedRuntimeInstrumentationProfile Source Spans Status Step Steps StopRule Subscription
        TelemetrySource TensorGroup TensorInfo TensorKey Tensors TracingObserver UsageError WAITING_COUNTER
        paused_ns pauses_between requests_in_flight
        Layout Recorder
        Blame Contents Culprit ONLY_SCANS SCANS Scan
        own_times_ns rounded_ns function_name is_programs_file
        add_runtime_instrumentation_event annotate call_after_fork raise_if_interruption""",
    "instrument.counters": """BackendProfilingContext BuiltinCounter Counter CounterClass CounterDirectory
        CounterRegistrar CounterService Interpolation Report""",
    "sinks": """read_loads read_calls read_requests
        ArrowSink Advice LogView ChromeTraceSink Diff ExecTimeSink FormatError MinMaxSink OpenTelemetrySink
        OutputExistsError PrometheusSink Recording ReplaySink Selection Summary diff export read_counters
        read_event_batches read_events read_ranges report summarize""",
    "sinks.analysis.display.layout": "Line Table",
    "sinks.analysis.display.overview": "lay_out",
    "sinks.analysis.wording": """advice_lines duration microseconds operator_type percent place_columns
        place_heading shortened""",
    "sinks.arrow.installing": "holds_a_log install_log",
    "sinks.minmax.writer": "RangesDraft",
    "sinks.arrow.reader": "LogFolder",
    "sinks.arrow.presence": "seal_log",
    "sinks.delivery.operators": "operators_of",
    "sinks.exec_time": "ExecTimeSink ExecTimes UNSUPPORTED_US read_exec_times",
    "sinks.files": "StrPath is_uri local_path refuse_existing rejected_path without_keys written_atomically",
    "sinks.layer_names": "Layer NO_LAYER layer_of_module layer_of_name shared_start",
    "sinks.delivery.resources": "OwnFile OwnSocket start_thread unpatched",
    "sinks.delivery.threads": "frames_of_other_threads quota_cores",
    "sinks.delivery.at_exit": "call_at_end is_terminated",
    "sinks.prometheus.collector": "FolderCollector",
    "sinks.prometheus.sink": "MetricsFolderSink",
    "sinks.text": "counted printable",
    "sinks.yardstick": "Yardstick",
    "runtime": """Adoption Backend BackendDescription BackendRegistry Comparison Config DynamicTensorContext
        Engine EngineRegistry Function FunctionSequence InferenceError InputError Kernel ModelDescription
        ModelError ModelFile OperatorDescription Plan PlanError PrepareConfig Region RunConfig Session
        SessionClosedError Setup Signature Tap TensorSpec WholeModel calibrate compare tap Tuning tune
        InputFiles read_samples export_onnx AccuracyError quantize verify""",
    "runtime.config": "KEYS TYPE_KEY_PREFIX as_text",
    "runtime.engines": "BUILT_IN EngineEntry installed_engines",
    "runtime.inputs": "InputFiles format_shape random_samples read_batch read_samples read_targets",
    "runtime.quantization": """OnDeviceQuantization Outcome QuantizationError Report Sandbox State
        model_size_bytes quantize quantize_on_device quantize_with_outcome verify""",
    "runtime.sample": "MODEL digits",
    "runtime.sample.mobilenet": "untrained_mobilenet",
    "runtime.serving.tap_state": "TapState",
    "runtime.training": "Epoch Evaluation Trainer",
    "runtime.tuning.capture": "Capture MAX_SAMPLES most_calls read_capture",
    "runtime.tuning": "Floors Subject Trial check_options private_folder subject_of_file tune_subjects",
}


def top(module):
    return module.partition(".")[0]


class Source:
    """The four packages under `root`, parsed and never imported."""

    def __init__(self, root):
        self.texts, self.packages, self.exports = {}, {}, {}
        for file in sorted(file for layer in LAYERS for file in (root / layer).rglob("*.py")):
            parts = file.relative_to(root).with_suffix("").parts
            module = ".".join(parts).removesuffix(".__init__")
            self.texts[module], self.packages[module] = file.read_text(encoding="utf-8"), ".".join(parts[:-1])
        self.nodes = {module: list(ast.walk(ast.parse(text))) for module, text in self.texts.items()}
        for module, nodes in self.nodes.items():
            for node in nodes:
                if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                    self.exports[module] = ast.literal_eval(node.value)

    def imports(self, module):
        """Yield (imported module, name taken from it or None, local name), wherever the import stands."""
        for node in self.nodes[module]:
            if isinstance(node, ast.Import):
                yield from ((alias.name, None, alias.asname or alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), self.packages[module])
                for alias in node.names:
                    inner, local = f"{origin}.{alias.name}", alias.asname or alias.name
                    if inner in self.nodes and alias.name not in self.exports.get(origin, ()):
                        yield inner, None, local
                    else:
                        yield origin, alias.name, local


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield " imports ".join(reversed(error.args[1]))


def cycles(source):
    return cycle_in({module: {origin for origin, _, _ in source.imports(module)} for module in source.nodes})


def folder_cycles(source):
    """Take each folder as one module among its siblings. Its parent's `__init__.py` is no sibling."""
    graph = {}
    for module in source.nodes:
        for origin, _, _ in source.imports(module):
            paths = zip(
                *(accumulate(name.split("."), "{}.{}".format) for name in (module, origin)), strict=False
            )
            if siblings := next((pair for pair in paths if pair[0] != pair[1]), None):
                graph.setdefault(siblings[0], set()).add(siblings[1])
    return cycle_in(graph)


def upward_imports_in_runtime(source):
    levels = {
        f"runtime.{part}": level for level, parts in enumerate(RUNTIME_LEVELS) for part in parts.split()
    }
    for module in source.nodes:
        for origin in sorted({origin for origin, _, _ in source.imports(module)}):
            own, other = (levels.get(".".join(name.split(".")[:2])) for name in (module, origin))
            if None not in (own, other) and other > own:
                yield f"{module} imports {origin}"


def upward_imports(source):
    for module, nodes in source.nodes.items():
        origins = [origin for origin, _, _ in source.imports(module)]
        for node in nodes:
            if isinstance(node, ast.Call) and re.search(
                "(import|run)_module$|__import__", ast.unparse(node.func)
            ):
                origins += [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
        above = LAYERS[LAYERS.index(top(module)) + 1 :]
        yield from (f"{module} imports {origin}" for origin in origins if top(str(origin)) in above)


def unexported_crossings(source):
    for module, nodes in source.nodes.items():
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        for origin, name, local in source.imports(module):
            if top(origin) not in LAYERS or top(origin) == top(module):
                continue
            if origin not in source.exports:
                yield f"{module} uses {origin}{f'.{name}' if name else ''}, but that module has no __all__"
                continue
            used = {name} if name else {node.attr for node in attributes if ast.unparse(node.value) == local}
            yield from (f"{module} uses {origin}.{n}" for n in sorted(used - {"*", *source.exports[origin]}))


def private_touches(source):
    for module, nodes in source.nodes.items():
        for node in nodes if top(module) == "instrument" else ():
            match node:
                case ast.Attribute(owner, name) | ast.Call(
                    ast.Name("getattr" | "setattr" | "hasattr"), [owner, ast.Constant(name), *_]
                ):
                    is_private = (
                        name[0] == "_" and not name.endswith("__") and name not in NAMED_TUPLE_MEMBERS
                    )
                    if is_private and ast.unparse(owner) not in ("self", "cls", "super()"):
                        yield f"{module}:{node.lineno} touches {ast.unparse(owner)}.{name}"


def engines_in_serving(source):
    for module, text in source.texts.items():
        if module.split(".")[:2] == ["runtime", "serving"]:
            for engine in sorted(set(re.findall("litert|xnnpack|onnx|torch", text.lower()))):
                yield f"{module} names {engine}"


def foreign_libraries(source):
    for module in source.nodes:
        libraries = {top(origin) for origin, _, _ in source.imports(module)} - {
            *sys.stdlib_module_names,
            *LAYERS,
        }
        banned = {
            "instrument": libraries - {"blinker", "numpy"},
            "sinks": libraries & {"ai_edge_litert", "onnx", "onnxruntime", "torch"},
        }
        yield from (f"{module} imports {library}" for library in banned.get(top(module), ()))


CHECKERS = (
    cycles,
    folder_cycles,
    upward_imports,
    upward_imports_in_runtime,
    unexported_crossings,
    private_touches,
    engines_in_serving,
    foreign_libraries,
)


@pytest.fixture(scope="module")
def source():
    return Source(ROOT)


@pytest.mark.parametrize("checker", CHECKERS)
def test_the_source_keeps_the_rule(source, checker):
    found = list(checker(source))
    assert not found, "\n".join(found)


@pytest.mark.parametrize("module", EXPORTS)
def test_the_exported_names(source, module):
    """An exported name stays for good, so adding one is a decision."""
    assert sorted(source.exports[module]) == sorted(EXPORTS[module].split())
    assert all(hasattr(importlib.import_module(module), name) for name in source.exports[module])


def test_no_other_module_exports(source):
    """The names of `optap` itself are held to the manual, in tests/optap/test_front_door.py."""
    assert source.exports.keys() == {*EXPORTS, "optap"}


SOUND_TREE = {
    "instrument/__init__.py": "from instrument.bus import Bus\n__all__ = ['Bus']",
    "instrument/bus.py": "from instrument import key\nself._own, key._replace(), key.__doc__",
    "instrument/key.py": "import numpy",
    "sinks/__init__.py": "import instrument\ninstrument.Bus",
    "runtime/config.py": "",
    "runtime/model/graph.py": "import runtime.config",
    "sinks/arrow/reader.py": "import sinks.delivery.queue",
    "sinks/arrow/schema.py": "",
    "sinks/delivery/queue.py": "",
    "runtime/serving/dispatcher.py": "from instrument import Bus",
    "optap/__init__.py": "from instrument import *",
}


@pytest.mark.parametrize(
    ("checker", "file", "text"),
    [
        (cycles, "instrument/key.py", "if TYPE_CHECKING:\n    from instrument.bus import Bus"),
        (cycles, "instrument/key.py", "def f():\n    from . import bus"),
        (cycles, "instrument/key.py", "from instrument import Bus"),
        (upward_imports, "sinks/log.py", "def f():\n    import runtime.session"),
        (upward_imports, "sinks/log.py", "importlib.import_module('optap.cli')"),
        (upward_imports, "runtime/tool.py", "from optap.cli import main"),
        (folder_cycles, "sinks/delivery/writer.py", "def f():\n    from sinks.arrow import schema"),
        (folder_cycles, "runtime/config.py", "import runtime.model.loading"),
        (upward_imports_in_runtime, "runtime/inputs/files.py", "import runtime.serving.pool"),
        (upward_imports_in_runtime, "runtime/plans.py", "from runtime.engines.base import Engine"),
        (unexported_crossings, "sinks/log.py", "from instrument.bus import Bus"),
        (unexported_crossings, "sinks/log.py", "from instrument import Hidden"),
        (unexported_crossings, "sinks/log.py", "from instrument import bus"),
        (unexported_crossings, "sinks/log.py", "import instrument as i\ni.bus.Bus"),
        (private_touches, "instrument/key.py", "self.bus._routes"),
        (private_touches, "instrument/key.py", "getattr(sampler, '_left', 0)"),
        (engines_in_serving, "runtime/serving/dispatcher.py", "# as LiteRT does"),
        (foreign_libraries, "instrument/key.py", "import pyarrow"),
        (foreign_libraries, "sinks/log.py", "from onnxruntime import InferenceSession"),
    ],
)
def test_a_checker_finds_a_planted_fault(tmp_path, checker, file, text):
    for files, count in ((SOUND_TREE, 0), ({file: text}, 1)):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        assert len(list(checker(Source(tmp_path)))) == count
