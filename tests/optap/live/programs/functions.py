"""Stores its functions in every way before it calls them, and prints what it can see of them."""

import asyncio
import inspect
import multiprocessing
import pickle
import sys
import threading
import traceback

from ai_edge_litert.interpreter import Interpreter
from stored import Base, at_import, borrowed

model = Interpreter("model.tflite", num_threads=1)
model.allocate_tensors()
registry = {}


def register(function):
    registry[function.__name__] = function
    return lambda: None


@register
def handle(times=1):
    """Its docstring."""
    for _ in range(times):
        model.invoke()
    return sorted(locals()), sys._getframe(1).f_code.co_name


def fails():
    raise KeyError("on purpose")


def tokens():
    model.invoke()
    print((yield 1))
    yield from (model.invoke() for _ in range(2))


async def async_tokens():
    yield model.invoke()
    yield model.invoke()


class Service(Base):
    async def answer(self):
        await asyncio.sleep(0)
        model.invoke()
        return super().inherited(), self.__private()

    def __private(self):
        return "private"

    @staticmethod
    def static():
        model.invoke()

    @classmethod
    def of_class(cls):
        model.invoke()


def in_child():
    model.invoke()


async def serve():
    print(await asyncio.gather(Service().answer(), Service().answer()))
    async for _ in async_tokens():
        model.invoke()


def main(default=registry["handle"]):
    print(default(2), default.__doc__, inspect.signature(default), inspect.getsourcelines(fails))
    thread = threading.Thread(target=registry["handle"])
    thread.start()
    thread.join()
    try:
        pickle.loads(pickle.dumps(fails))()
    except KeyError:
        traceback.print_exc()
    generator = tokens()
    next(generator)
    model.invoke()
    generator.send("sent")
    model.invoke()
    list(generator)
    asyncio.run(serve())
    Service.static(), Service.of_class(), at_import(), borrowed("")
    child = multiprocessing.get_context("spawn").Process(target=in_child)
    child.start()
    child.join()
    print("end", child.exitcode, sys.getprofile(), sorted(globals()))
    raise KeyError("at the end")


if __name__ == "__main__":
    main()
