import numpy as np

from gpujobs.scheduler.batch_slots import ALIGNMENT, Slot, SlotReader


def test_a_slot_is_reused_until_a_value_outgrows_it_and_its_arrays_are_aligned():
    slot, reader, addresses = Slot(), SlotReader(), []
    for length in (0, 1000, 10, 1100, 5000):
        batch = {"odd": np.ones(3, "u1"), "x": np.arange(2.0 * length).reshape(2, length).T, "n": 1}
        taken = reader.take(value := slot.put(batch))
        np.testing.assert_equal(taken, batch)
        assert not length or taken["x"].ctypes.data % ALIGNMENT == 0
        addresses.append(value.address)
    assert [addresses.index(address) for address in addresses] == [0, 1, 1, 1, 4]
