"""Each way to hand over memory, and lists of pages."""

import array
import gc
import importlib.util
import mmap
import unittest
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
from support import PAGES, WORDS, Pair

import multirail
from multirail import Batch


def by_dlpack(values: Any) -> object:
    return SimpleNamespace(__dlpack__=values.__dlpack__)


def by_old_dlpack(values: Any) -> object:
    return SimpleNamespace(__dlpack__=lambda: values.__dlpack__())


def by_interface(values: Any) -> object:
    return SimpleNamespace(__cuda_array_interface__=values.__array_interface__, base=values)


PROTOCOLS = (memoryview, by_dlpack, by_old_dlpack, by_interface)


class Tensors(Pair):
    def fill(self, tensor: object) -> None:
        """Writes our page 3 to the second page of `tensor`, which has four."""
        with self.theirs.register(tensor) as region:
            self.assertEqual((region.nbytes, region.page_bytes), (32 * WORDS, 8 * WORDS))
            remote = self.peer.region(region.descriptor)
            self.peer.write(Batch().pages(self.local, [3], remote, [1])).wait()

    def test_each_protocol_is_written_in_place(self) -> None:
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                values = np.zeros((6, WORDS), np.int64)
                self.fill(protocol(values[2:]))
                self.assertEqual(values[3].tolist(), self.source[3].tolist())
                self.assertEqual(np.count_nonzero(values), WORDS)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "there is no PyTorch")
    def test_pytorch(self) -> None:
        import torch

        values = torch.zeros((6, 4 * WORDS), dtype=torch.bfloat16)
        self.fill(values[2:])
        self.assertEqual(values[3].view(torch.int64).tolist(), self.source[3].tolist())
        pages = torch.tensor([5, 2])
        self.peer.write(Batch().pages(self.local, pages, self.remote, pages)).wait()
        self.assertEqual(self.cache[5].tolist(), self.source[5].tolist())
        for tensor, cause in [(values.T, "contiguous"), (values.clone().requires_grad_(), "grad")]:
            self.assertRaisesRegex(multirail.BadTensor, cause, self.ours.register, tensor)

    def test_what_cannot_be_used_in_place_is_refused(self) -> None:
        frozen = self.source.copy()
        frozen.flags.writeable = False
        cases = [
            (self.source[:, ::2], "not contiguous"),
            (self.source.T, "not contiguous"),
            (self.source[::-1], "not contiguous"),
            (frozen, "read-?only"),
            (self.source[:0], "empty"),
        ]
        for protocol in PROTOCOLS:
            for values, cause in cases:
                with self.subTest(protocol), self.assertRaisesRegex(multirail.BadTensor, cause):
                    self.ours.register(protocol(values))
        self.assertRaisesRegex(multirail.BadTensor, "read-only", self.ours.register, b"bytes")
        self.assertRaisesRegex(multirail.BadTensor, "objects", self.ours.register, np.array([None]))
        self.assertRaisesRegex(TypeError, "a list has none of", self.ours.register, [1])
        with self.assertRaisesRegex(multirail.RegistrationFailed, "writable host memory"):
            self.ours.register_address(4096, 8, None)

    def test_a_tensor_lives_until_its_region_is_withdrawn(self) -> None:
        for protocol in PROTOCOLS:
            with self.subTest(protocol):
                values = np.ones((2, WORDS))
                region, alive = self.ours.register(protocol(values)), weakref.ref(values)
                del values
                gc.collect()
                self.assertIsNotNone(alive())
                region.withdraw()
                self.assertIsNone(alive())

    def test_a_registered_mapping_cannot_be_closed(self) -> None:
        with mmap.mmap(-1, 4096) as mapping, self.ours.register(mapping):
            self.assertRaises(BufferError, mapping.close)

    def test_a_transfer_outlives_every_reference_to_it_and_its_region(self) -> None:
        region = self.ours.register(self.source + 7)
        batch = Batch().pages(region, range(PAGES), self.remote, range(PAGES))
        self.peer.write(batch, notify=b"")
        del region, batch
        gc.collect()
        self.theirs.notification().wait(30)
        self.assertTrue((self.cache == self.source + 7).all())

    def test_a_region_keeps_the_storage_beneath_its_tensor(self) -> None:
        storages = [np.zeros(1)]
        storage = weakref.ref(storages[0])

        class Tensor(bytearray):
            untyped_storage = storages.pop

        with self.ours.register(Tensor(8)):
            self.assertEqual((storages, storage() is None), ([], False))

    def test_each_kind_of_page_list(self) -> None:
        pages = [9, 2, 3]
        kinds: list[Any] = [pages, tuple(pages), array.array("I", pages), np.repeat(pages, 2)[::2]]
        kinds += [np.array(pages, it) for it in ("i8", "u8", "i4", "u2", ">i4")]
        for kind in kinds:
            with self.subTest(kind):
                self.cache[:] = 0
                self.peer.write(Batch().pages(self.local, kind, self.remote, range(3))).wait()
                self.assertTrue((self.cache[:3] == self.source[pages]).all())
                self.assertFalse(self.cache[3:].any())

    def test_pages_of_two_sizes_are_refused(self) -> None:
        remote = self.peer.region(self.theirs.register(np.zeros((4, 100), np.uint8)).descriptor)
        self.assertEqual(remote.page_bytes, 100)
        with self.assertRaisesRegex(multirail.BadArgument, "8192 bytes, and the remote one of 100"):
            Batch().pages(self.local, [0], remote, [0])
        self.assertRaises(multirail.BadArgument, self.ours.register, bytearray(8), page_bytes=0)

    def test_swapped_regions_are_a_type_error(self) -> None:
        cases: list[Any] = [(self.remote, self.local), (self.local, self.target)]
        for first, second in cases:
            with self.assertRaisesRegex(TypeError, "our Region first"):
                Batch().pages(first, [0], second, [0])
            with self.assertRaisesRegex(TypeError, "our Region first"):
                Batch().ranges(first, [0], second, [0], [8])

    def test_a_host_tensor_is_near_the_first_device(self) -> None:
        self.assertEqual(multirail.device_near(self.source), 0)
        self.assertRaisesRegex(multirail.DeviceError, "no GPU 1000", multirail.device_near, 1000)

    def test_a_bad_list_is_refused_and_adds_nothing(self) -> None:
        batch = Batch()
        cases: list[tuple[Any, type[Exception], str]] = [
            ([0, PAGES], multirail.OutOfBounds, "outside the local region"),
            ([0, -1], multirail.OutOfBounds, "negative"),
            (np.array([0, -1], "i4"), multirail.OutOfBounds, "negative"),
            ([0], multirail.BadArgument, "pair up"),
            (np.array([0.0, 1.0]), TypeError, "integer"),
            (np.array([False, True]), TypeError, "boolean"),
            ([False, True], TypeError, "boolean"),
            (np.array([[0, 1]]), TypeError, "integer"),
        ]
        for pages, error, cause in cases:
            with self.subTest(pages), self.assertRaisesRegex(error, cause):
                batch.pages(self.local, pages, self.remote, [0, 1])
        with self.assertRaises(multirail.OutOfBounds):
            batch.ranges(self.local, [0, 0], self.remote, [0, self.remote.nbytes], [8, 8])
        with self.assertRaisesRegex(multirail.BadArgument, "pair up"):
            batch.ranges(self.local, [0], self.remote, [0], [8, 8])
        with self.assertRaisesRegex(multirail.BadArgument, "page_bytes"):
            batch.pages(self.ours.register(bytearray(8)), [0], self.remote, [0])
        self.peer.write(batch.ranges(self.local, [16], self.remote, [8], [16])).wait()
        self.assertEqual((self.cache[0, :4].tolist(), self.cache.sum()), ([0, 3, 4, 0], 7))
