import numpy as np
import pytest

from instrument import FloatBlock


@pytest.mark.parametrize("seed", range(20))
def test_each_array_has_its_own_extremes_wherever_it_lies(seed):
    generator = np.random.default_rng(seed)
    memory, arrays, start = np.full(2000, np.nan, np.float32), [np.empty((2, 3), np.float32)], 0
    for size, padding in generator.choice([1, 2, 15, 16, 40], (12, 2)):
        arrays.append(memory[start : start + size])
        start += size + padding - 1
    arrays += [arrays[3], arrays[5][-1:].reshape(())]
    arrays = [arrays[i] for i in generator.permutation(len(arrays))]
    block = FloatBlock(arrays)
    for special in (0, np.nan, -np.inf):
        for array in arrays:
            array[...] = generator.normal(size=array.shape)
        arrays[0].flat[-1] = special
        np.testing.assert_array_equal(block.extremes(), [f(a) for a in arrays for f in (np.min, np.max)])


def test_no_arrays_have_no_extremes():
    assert FloatBlock([]).extremes() == []
