"""An engine that another package might bring, for the models of `doubling`."""

import weakref

import optap


class DoublerAdoption(optap.Adoption):
    def __init__(self, target):
        self.target = weakref.ref(target)

    def identify(self):
        return "doubler", ""

    def describe(self):
        return optap.ModelDescription("doubler", "", [], [])

    def install(self, publisher):
        def predict(x):
            model = self.target()
            return publisher.observe(optap.Recorder(), x, type(model).predict, model, x)

        self.target().predict = predict

    def remove(self):
        if model := self.target():
            del model.predict


class DoublerEngine(optap.Engine):
    adopts = "a doubling.Doubler"

    @classmethod
    def open(cls, file):
        return None

    @classmethod
    def adopt(cls, target):
        return DoublerAdoption(target) if type(target).__name__ == "Doubler" else None
