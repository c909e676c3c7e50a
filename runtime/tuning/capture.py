"""Takes a running program's models, with their settings and a sample of their inputs, and reads them back.

All of the program's processes write to one private folder. Each file is whole as soon as it has its name, so
nothing is left to do when a process ends, however it ends. Only plain data is pickled, because the agent
imports this package under another name.

    models/DIGEST/       a model's files
    uses/DIGEST/         one way of calling a model: `about`, a file for each sample, and a few answers
    uses/DIGEST/calls-PID, models/DIGEST.loads-PID
                         empty files, whose length is a count
    problems/DIGEST      why a model is left out
"""

from __future__ import annotations

import hashlib
import os
import pickle
import random
import shutil
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from instrument import Bus, Load, Observer, Publisher, call_after_fork, raise_if_interruption
from runtime.engines.answers import Answer, tolerance_of
from runtime.engines.base import file_key
from runtime.engines.litert.interception import native_of
from runtime.engines.onnxruntime.recorder import copied_outputs, fed_array, input_types
from runtime.engines.registry import EngineRegistry
from runtime.engines.torch.calls import as_array, result_source, save_module, split_call
from runtime.errors import InputError, ModelError
from runtime.model.graph import Array
from runtime.model.loading import ModelFile, load_model, read_onnx_model
from runtime.model.state import is_stateful
from runtime.tuning.pytorch import TorchRunner, call_settings, module_settings
from runtime.tuning.runners import LiteRTRunner, OnnxRunner
from runtime.tuning.subject import MAX_SAMPLES, MAX_SAMPLES_BYTES, Runner, Subject, axis_orders_of

__all__ = ["MAX_SAMPLES", "Capture", "most_calls", "read_capture"]

_MAX_ANSWERS = 8
_MAX_MODELS, _MAX_USES_OF_A_MODEL = 16, 8
_RARE_USE_SHARE, _MANY_LOADS = 0.1, 5
_RUNNERS: dict[str, type[Runner]] = {"onnxruntime": OnnxRunner, "litert": LiteRTRunner, "torch": TorchRunner}
_INTERPRETER_PARAMETERS = (
    "model_path model_content experimental_delegates num_threads experimental_op_resolver_type"
)


class _Model(NamedTuple):
    name: str
    engine: str
    file: str
    """Its copy, within the folder."""
    path: str
    place: str
    settings: dict[str, Any]


class _Call(NamedTuple):
    model: _Model
    settings: dict[str, Any]
    read_inputs: Callable[[], dict[str, Array]]
    """They may lie in the program's own memory."""
    finish: Callable[[Any], dict[str, Any]] = lambda result: {}
    """Gets the result of a use's first call, and returns more settings."""
    read_outputs: Callable[[Any], list[Array]] = lambda result: []
    """Gets a call's result, and returns the outputs by which to check that the copy has the same weights."""


class _Use:
    """What one process knows of one way of calling a model."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.calls, self.capacity, self.is_described = folder, 0, MAX_SAMPLES, False
        self.axis_orders: dict[str, tuple[int, ...]] = {}
        self.answers = 0
        """An answer is kept each time that the number of calls has doubled."""
        self._random = random.Random(os.getpid())
        self._first_slot = self._random.randrange(MAX_SAMPLES)  # short-lived processes fill different ones

    def next_slot(self) -> int | None:
        """Count a call, and say which sample it replaces. Every call has the same chance to stay."""
        self.calls += 1
        if self.calls <= self.capacity:
            return self._first_slot + self.calls
        slot = self._random.randrange(self.calls)
        return slot if slot < self.capacity else None

    def keep(self, slot: int, feeds: Mapping[str, Array]) -> None:
        capacity = MAX_SAMPLES_BYTES // max(1, sum(array.nbytes for array in feeds.values()))
        if not capacity:
            raise InputError(f"a call's inputs take more than {MAX_SAMPLES_BYTES >> 20} MiB")
        for surplus in range(capacity, self.capacity):
            (self.folder / f"{surplus}.sample").unlink(missing_ok=True)
        self.capacity = min(self.capacity, capacity)
        with _created(self.folder / f"{slot % self.capacity}.sample") as file:
            pickle.dump((time.time_ns(), feeds), file)


class Capture:
    """Lives in each process of the program. Give `take` each model that the program makes."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._bus = folder, Bus()
        self._bus.attach(Observer())  # an idle bus hears of no calls
        self._files: dict[object, str] = {}
        """The copies of the models that this process has met, by what is cheap to find out about each."""
        self._modules: weakref.WeakKeyDictionary[Any, _Model | None] = weakref.WeakKeyDictionary()
        self._start_afresh()
        call_after_fork(self._start_afresh)

    def take(self, target: Any, arguments: Any = ((), {})) -> None:
        """Copy a model, unless it has been loaded before, and take samples from its calls."""
        with self._noting_problems(type(target).__name__):
            adoption = EngineRegistry().adopt(target)
            adoption.shared = {}
            describe: Callable[[Any, Any], _Call | None]
            if hasattr(target, "named_modules"):
                describe = self._module_call
                weakref.finalize(target, adoption.remove).atexit = False
            elif hasattr(target, "get_session_options"):
                model = self._file_model("onnxruntime", adoption.path(), target._model_bytes, {})
                describe = partial(_session_call, model)
            elif hasattr(target, "get_signature_runner"):
                content, settings = getattr(target, "_model_content", None), _interpreter_settings(*arguments)
                model = self._file_model("litert", adoption.path(), content, settings)
                describe = partial(_interpreter_call, model, weakref.ref(target))
            else:
                raise ModelError("only sessions, interpreters and modules are tuned")
            self._bus.cache[Capture] = self
            publisher = _Sampling(self._bus)
            publisher.describe = describe
            adoption.install(publisher)

    def begin(self, describe: Callable[[Any, Any], _Call | None] | None, recorder: Any, inputs: Any) -> Any:
        """Copy a call's inputs if it is chosen, before the model or the program can alter them."""
        call = None
        with self._noting_problems(lambda: _name_of(describe, recorder)):
            call = (describe or self._module_call)(recorder, inputs)
        if call is None:
            return None
        with self._noting_problems(call.model.name):
            with self._lock:
                if (use := self._use_of(call)) is None:
                    return None
                slot = use.next_slot()
                _write_count(use.folder / "calls", use.calls)
            if slot is not None:
                feeds = call.read_inputs()
                if not use.is_described:
                    use.axis_orders = axis_orders_of(feeds)
                return call, use, slot, {name: array.copy() for name, array in feeds.items()}
        return None

    def end(self, call: _Call, use: _Use, slot: int, feeds: dict[str, Array], *, result: Any) -> None:
        """Keep a sample whose call has succeeded."""
        with self._noting_problems(call.model.name), self._lock:
            if not use.is_described:
                use.is_described = True
                cores = tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()
                settings = {**call.model.settings, **call.settings, **call.finish(result)}
                about = {"settings": settings, "cores": cores, "axis_orders": use.axis_orders}
                with _created(use.folder / "about") as file:
                    pickle.dump(call.model._asdict() | about, file)
            use.keep(slot, feeds)
            if use.calls.bit_length() > use.answers and (outputs := call.read_outputs(result)):
                use.answers = use.calls.bit_length()
                with _created(use.folder / f"{use.answers % _MAX_ANSWERS}.answer") as file:
                    pickle.dump((feeds, outputs), file)

    def _use_of(self, call: _Call) -> _Use | None:
        uses, key = self._uses.setdefault(call.model.file, {}), repr((call.model.settings, call.settings))
        if key not in uses and len(uses) < _MAX_USES_OF_A_MODEL:
            folder = self._folder / "uses" / _digest(f"{call.model.file}{key}".encode())
            folder.mkdir(0o700, exist_ok=True)
            uses[key] = _Use(folder)
        return uses.get(key)

    def _file_model(self, engine: str, path: str, content: bytes | None, settings: dict[str, Any]) -> _Model:
        """The copy is made now, for the program may load its model from a file that it then deletes."""
        if not (path or content):
            raise ModelError("its file cannot be found")
        key = file_key(path) if path else _digest(content or b"")
        with self._lock:
            if key not in self._files:
                self._files[key] = self._copy(engine, Path(path) if path else None, content)
            return self._loaded(Path(path).stem or "model", engine, self._files[key], path, settings)

    def _copy(self, engine: str, path: Path | None, content: bytes | None) -> str:
        content = path.read_bytes() if path else bytes(content or b"")
        digest, linked = _digest(content), []
        if path and engine == "onnxruntime" and b"location" in content:  # it may have external data
            model = read_onnx_model(ModelFile(path.stem, content, path))
            if model and model.file.data_files:
                digest, linked = _digest(model.hash.encode()), [data.path for data in model.file.data_files]
        is_ort = content[4:8] == b"ORTM"
        file = f"models/{digest}/model{'.tflite' if engine == 'litert' else '.ort' if is_ort else '.onnx'}"
        if self._make_room(file):
            for data in linked:
                copy = (self._folder / file).parent / data.relative_to(path.parent if path else "")
                copy.parent.mkdir(0o700, parents=True, exist_ok=True)
                with data.open("rb") as original, _created(copy) as output:
                    shutil.copyfileobj(original, output)
            with _created(self._folder / file) as output:
                output.write(content)
        return file

    def _make_room(self, file: str) -> bool:
        """Make the folder for a model's copy, and return whether that copy has yet to be written."""
        folder = (self._folder / file).parent
        if not folder.exists() and sum(each.is_dir() for each in folder.parent.iterdir()) >= _MAX_MODELS:
            raise ModelError(f"only the first {_MAX_MODELS} models are taken")
        folder.mkdir(0o700, exist_ok=True)
        return not (self._folder / file).exists()

    def _loaded(self, name: str, engine: str, file: str, path: str, settings: dict[str, Any]) -> _Model:
        self._loads[file] += 1
        _write_count((self._folder / file).parent.with_suffix(".loads"), self._loads[file])
        load = Load.of_now(name, path, "open", 0, 0)
        return _Model(name, engine, file, path, f"{load.file}:{load.line}", settings)

    def _module_call(self, recorder: Any, inputs: Any) -> _Call | None:
        from runtime.engines.torch.recorder import this_thread

        if len(this_thread.caller.models or ()) > 1:  # it is a part of the call around it
            return None
        module = recorder.tree.module()
        form, tensors = split_call(module, *inputs)
        with self._lock:
            if recorder not in self._modules:
                self._modules[recorder] = None  # after a failure, it is not tried again
                self._modules[recorder] = self._module_model(module)
            if (model := self._modules[recorder]) is None:
                return None
        return _Call(
            model,
            call_settings(form),
            lambda: {name: as_array(tensor) for name, tensor in tensors.items()},
            lambda result: {"result": result_source(result, form, tensors)},
        )

    def _module_model(self, module: Any) -> _Model:
        """Modules of one outline are the same model if a few values from each of their weights agree."""
        from torch.nn.parameter import is_lazy

        from runtime.engines.torch.tree import outline_of, type_name

        settings = module_settings(module)
        weights = [each.detach().reshape(-1) for each in module.parameters() if not is_lazy(each)]
        values = [as_array(each[:: len(each) // 16 + 1]).tobytes() for each in weights]
        key = repr((outline_of(module), settings["is_training"])).encode()
        file = f"models/{_digest(b''.join([key, *values]))}/model.pt"
        if self._make_room(file):
            with _created(self._folder / file) as output:
                save_module(module, output)
        return self._loaded(type_name(module), "torch", file, "", settings)

    @contextmanager
    def _noting_problems(self, name: str | Callable[[], str]) -> Iterator[None]:
        """No fault in the block reaches the program. The command reports it."""
        try:
            yield
        except Exception as error:
            raise_if_interruption(error)
            model = name if isinstance(name, str) else name()
            problem = f"calls of {model}, because {error}".encode(errors="replace")
            if problem not in self._problems and len(self._problems) < _MAX_MODELS:
                self._problems.add(problem)
                with suppress(OSError), _created(self._folder / "problems" / _digest(problem)) as file:
                    file.write(problem)

    def _start_afresh(self) -> None:
        self._lock = threading.RLock()
        self._uses: dict[str, dict[str, _Use]] = {}
        self._loads: Counter[str] = Counter()
        self._problems: set[bytes] = set()


class _Sampling(Publisher):
    """Takes the place of a tap's publisher, and gives each call to the bus's `Capture`."""

    describe: Callable[[Any, Any], _Call | None] | None = None
    """It is None for a module's part that is called alone."""

    @property
    def _capture(self) -> Capture:
        return cast(Capture, cast(Bus, self.bus).cache[Capture])

    def begin(self, recorder: Any, inputs: Any, inspected: Any = None) -> Any:
        return self._capture.begin(self.describe, recorder, inputs)

    def end(self, call: Any, result: Any, error: BaseException | None) -> None:
        if call and error is None:
            self._capture.end(*call, result=result)


def _name_of(describe: Any, recorder: Any) -> str:
    return str(describe.args[0].name if isinstance(describe, partial) else recorder.tree.root.type)


def _session_call(model: _Model, recorder: Any, inputs: Any) -> _Call:
    session, method, feeds, is_stock = inputs
    if method == "run_with_iobinding":
        raise InputError("the inputs of run_with_iobinding cannot be read back")
    settings = {**OnnxRunner.settings_of(session), "inputs": sorted(feeds)}

    def read_inputs() -> dict[str, Array]:
        types = input_types(session)
        return {name: fed_array(value, types.get(name)) for name, value in feeds.items()}

    return _Call(
        model, settings, read_inputs, read_outputs=lambda result: copied_outputs(is_stock and result)
    )


def _interpreter_settings(positional: Any, named: Any) -> dict[str, Any]:
    given = dict(zip(_INTERPRETER_PARAMETERS.split(), positional, strict=False), **named)
    resolver = given.get("experimental_op_resolver_type")
    return {
        "threads": given.get("num_threads"),
        "resolver": resolver.name if resolver else "AUTO",
        "delegates": [(each._library._name, {}) for each in given.get("experimental_delegates") or ()],
    }


def _interpreter_call(model: _Model, interpreter: Callable[[], Any], recorder: Any, inputs: Any) -> _Call:
    """The native object is never held, for LiteRT refuses to run while anything else refers to it."""

    def native() -> Any:
        return native_of(interpreter()._interpreter)

    subgraph, signature = inputs[0] if inputs else 0, None
    tensors = {native().TensorName(index, 0): index for index in native().InputIndices().tolist()}
    outputs = native().OutputIndices().tolist()
    for key, definition in native().GetSignatureDefs().items() if inputs else ():
        if native().GetSubgraphIndexFromSignature(key) == subgraph:
            signature, tensors, outputs = key, definition["inputs"], list(definition["outputs"].values())

    def read_outputs(result: Any) -> list[Array]:
        with suppress(ValueError):  # LiteRT gives no array for some, such as an empty one
            return [native().GetTensor(index, subgraph) for index in outputs]
        return []

    return _Call(
        model,
        {"signature": signature},
        lambda: {name: native().GetTensor(index, subgraph) for name, index in tensors.items()},
        read_outputs=read_outputs,
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def _created(path: Path) -> Iterator[IO[bytes]]:
    draft = path.with_name(f".draft-{os.getpid()}-{threading.get_ident()}")
    with open(draft, "wb", opener=_private) as file:
        yield file
    draft.replace(path)


def _write_count(stem: Path, count: int) -> None:
    with open(f"{stem}-{os.getpid()}", "ab", opener=_private) as file:
        file.truncate(count)


def _count(stem: Path) -> int:
    return sum(file.stat().st_size for file in stem.parent.glob(f"{stem.name}-*"))


def most_calls(folder: Path) -> int:
    """Return how often the program has made its most frequent call so far."""
    return max((_count(use / "calls") for use in folder.glob("uses/*")), default=0)


def _has_programs_weights(subject: Subject, answers: list[Path], notes: set[str]) -> bool:
    """Say whether the copy of a model answers as the program's did. If not, or if it may not, add a note."""
    if not answers:
        return True
    try:
        model = load_model(subject.model)
        if is_stateful(model):
            notes.add(
                f"{subject.name} keeps state. The trials start from its file's, and not from the program's."
            )
            return True
        runner, tolerance = subject.runner(subject), tolerance_of(model, is_on_cpu=True)
        if all(
            Answer(outputs, tolerance).is_matched_by(copied_outputs(runner.run(runner.prepare(feeds))))
            for feeds, outputs in (pickle.loads(file.read_bytes()) for file in answers)
        ):
            return True
    except Exception as error:  # the first trial says why it cannot run
        raise_if_interruption(error)
        return True
    notes.add(
        f"Left out: {subject.name}, because its file answers differently from the program, which seems to"
        " give it other weights. Save those in a file and load that."
    )
    return False


def read_capture(folder: Path) -> tuple[list[Subject], list[str]]:
    """Return the models that were called, the most often called first, and notes about the program."""
    subjects, notes = [], set[str]()
    for file in sorted(folder.glob("uses/*/about")):
        about = pickle.loads(file.read_bytes())
        timed = [pickle.loads(sample.read_bytes()) for sample in file.parent.glob("*.sample")]
        samples = [feeds for _, feeds in sorted(timed, key=lambda pair: pair[0])]
        runner, model = _RUNNERS[about.pop("engine")], folder / about.pop("file")
        calls, loads = _count(file.parent / "calls"), _count(model.parent.with_suffix(".loads"))
        subject = Subject(runner=runner, model=model, samples=samples, calls=calls, **about)
        if samples and _has_programs_weights(subject, sorted(file.parent.glob("*.answer")), notes):
            subjects.append(subject)
        if loads >= max(_MANY_LOADS, calls / 2):
            notes.add(
                f"{about['name']} was loaded {loads:,} times, at {about['place']}. The trials leave that time"
                " out. Load it once, and keep it."
            )
    subjects.sort(key=lambda subject: (-subject.calls, subject.place))
    most = {subject.model: subject.calls for subject in reversed(subjects)}
    usual = [subject for subject in subjects if subject.calls >= _RARE_USE_SHARE * most[subject.model]]
    problems = sorted(file.read_text("utf-8") for file in folder.glob("problems/[!.]*"))
    return usual, [*(f"Left out: {problem}." for problem in problems), *sorted(notes)]
