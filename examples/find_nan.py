"""Find the first operator that makes a NaN or an infinity, and keep the input that caused it."""

import tempfile
from pathlib import Path

import optap
from runtime import sample

images, _ = sample.digits()
images[7] *= 3e38  # finite, but large enough to overflow inside the model

replay = Path(tempfile.mkdtemp(prefix="optap-nan-")) / "replay.npz"
watch = optap.NonFiniteWatch(optap.ReplaySink(replay))
with optap.Session(sample.MODEL) as session:
    session.attach(watch)  # it leaves by itself after its first finding
    for request_id, image in enumerate(images[:20]):
        with optap.annotate(request_id=request_id):
            session.run(image[None])

print(watch.finding)
print(f"That request's input is in {replay}")
