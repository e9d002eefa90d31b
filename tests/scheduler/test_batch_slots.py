import numpy as np

from gpujobs.scheduler.batch_slots import ALIGNMENT, Region, Slot, SlotReader
from gpujobs.scheduler.shared_memory import Segment, attach


def test_a_slot_is_reused_until_a_value_outgrows_it_and_its_arrays_are_aligned():
    slot, reader, addresses = Slot(), SlotReader(), []
    for length in (0, 1000, 10, 1100, 5000):
        batch = {"odd": np.ones(3, "u1"), "x": np.arange(2.0 * length).reshape(2, length).T, "n": 1}
        taken = reader.take(value := slot.put(batch))
        np.testing.assert_equal(taken, batch)
        assert not length or taken["x"].ctypes.data % ALIGNMENT == 0
        addresses.append(value.address)
    assert [addresses.index(address) for address in addresses] == [0, 1, 1, 1, 4]


def test_arrays_in_a_region_are_not_copied_arrive_aligned_and_outlast_its_creator():
    created = Segment(4096)
    region = Region.of_slot(segment := attach(created.address, created.size))
    (numbers := segment.array(512, float))[:] = range(512)
    del created
    batch, slot = [numbers[8:100], numbers[101:], numbers[:2] + 1], Slot()
    value = slot.put(batch, regions=[region])
    assert value.nbytes == 16
    taken = SlotReader().take(value)
    np.testing.assert_equal(taken, batch)
    assert [array.ctypes.data % 64 for array in taken] == [0, 0, 0]

    SlotReader().take(slot.put(batch, regions=[region._replace(ours=False)]))[0][:] = -1
    assert numbers[8] == 8
