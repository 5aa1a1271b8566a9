"""Runs a conformance case through the C interface on a device: the CPU, the shim or a GPU."""

import contextlib
import ctypes
import functools
import mmap
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from alignloss import _binding
from alignloss._binding import GATHER, LATTICE, SCATTER

ORDERS = ("ascending", "descending", "shuffled")
POISON = 0xFF  # NaN in every floating type, and -1 in every integer.
GUARD = 256


def built(name):
    """The path of one of the libraries in tests/cpp/cuda."""
    if "ALIGNLOSS_TEST_BUILD" not in os.environ:
        pytest.skip("ALIGNLOSS_TEST_BUILD does not name a build made with ALIGNLOSS_TESTS=ON")
    return str(Path(os.environ["ALIGNLOSS_TEST_BUILD"], "lib", f"lib{name}.so"))


def shim_environment():
    return {
        "ALIGNLOSS_CUDA_LIBRARY": built("shim_backend"),
        "ALIGNLOSS_CUDNN_LIBRARY": built("cudnn_double"),
    }


class Shim:
    stream = 0x57EA

    def __init__(self):
        self.library = ctypes.CDLL(built("cuda_shim"))
        # libalignloss reads both variables once. Other tests' subprocesses should not see them.
        with mock.patch.dict(os.environ, shim_environment()):
            empty_problem(backend=_binding.BACKENDS["cudnn"]).choose_backend()

    def reset(self, order="shuffled", is_capturing=False, fault="", number=0):
        """shim.h lists the faults. Kernels check themselves anew on a GPU with another number."""
        self.library.shim_set_order(ORDERS.index(order))
        self.library.shim_expect_stream(ctypes.c_void_p(self.stream), is_capturing)
        self.library.shim_set_fault(fault.encode())
        self.library.shim_set_device(number)
        return self

    @contextlib.contextmanager
    def holding(self, image):
        """Yields the address of a copy of `image` on the device, then copies that back."""
        pages = np.frombuffer(mmap.mmap(-1, len(image)), np.uint8)
        pages[:] = image
        address = pages.ctypes.data
        self.library.shim_set_device_memory(ctypes.c_void_p(address), ctypes.c_size_t(len(image)))
        try:
            yield address
        finally:
            self.library.shim_set_device_memory(None, ctypes.c_size_t(0))
        image[:] = pages


shim = functools.cache(Shim)


class Host:
    """The CPU, with the interface of a device."""

    stream = 0

    def reset(self, order=None):
        return self

    def holding(self, image):
        return contextlib.nullcontext(image.ctypes.data)


def empty_problem(**changes):
    nothing = (0, 8, b"nothing")
    fields = {"kind": _binding.CTC, "dtype": 0, "shape": (0, 1, 2), "strides": (0, 0, 0)}
    fields |= {"targets": nothing, "input_lengths": nothing, "target_lengths": nothing}
    return _binding.Problem(
        **fields | {"scores": 0, "max_target_length": 0, "cuda": True} | changes
    )


class Call:
    """One case's arrays, laid out between guards in one block of poisoned device memory.

    With `row_nodes`, the scores and the gradient are just those nodes' rows. With `occupancy`,
    `run` returns that third. `inputs` are the scores that `input_indices` name. Other options
    go to the binding by name.
    """

    def __init__(
        self,
        device,
        case,
        *,
        on_device=False,
        flat=False,
        integer_type=np.int64,
        time_major=False,
        in_place=False,
        misalignment=0,
        saved_offset=16,
        scale=None,
        row_nodes=None,
        occupancy=False,
        inputs=None,
        backend="native",
        **options,
    ):
        self.device, self.case, self.time_major = device, case, time_major
        targets = np.concatenate([*case.target_list, np.zeros(0, int)]) if flat else case.targets
        integers = zip(
            ("targets", "input_lengths", "target_lengths"),
            (targets, case.input_lengths, case.target_lengths),
        )
        self.integers = {name: np.ascontiguousarray(a, integer_type) for name, a in integers}
        self.inputs = self.integers.copy() if on_device else {}
        self.scores = np.ascontiguousarray(self._swap(case.scores if inputs is None else inputs))
        if inputs is not None:
            options["inputs"] = len(inputs)
        if row_nodes is not None:
            self.inputs["row_nodes"] = np.asarray(row_nodes, np.int64)
            rows = case.scores.reshape(-1, case.scores.shape[-1])
            self.scores = rows.take(self.inputs["row_nodes"], axis=0, mode="clip")
        self.real = np.dtype(np.float64 if case.scores.itemsize == 8 else np.float32)
        self.gradient_name = "scores" if in_place else "gradient"
        self.options = {
            "kind": getattr(_binding, case.kind.upper()),
            "dtype": _binding.DTYPES[case.scores.dtype.name],
            "shape": case.scores.shape,
            "strides": [step // self.scores.itemsize for step in self._swap(self.scores).strides],
            "max_target_length": case.targets.shape[1],
            "flat_target_count": len(targets) if flat else None,
            "blank": case.blank,
            "from_logits": case.from_logits,
            "cuda": not isinstance(device, Host),
            "integers_on_device": on_device and not isinstance(device, Host),
            "stream": device.stream,
            "backend": _binding.BACKENDS[backend],
        }
        self.options |= case.options | options
        self.score_strides = self.options["strides"]

        self.inputs["scores"] = self.scores
        if scale is not None:
            self.inputs["scale"] = np.asarray(scale, self.real)
        sizes = {name: array.nbytes for name, array in self.inputs.items()}
        sizes |= {"gradient": self.scores.nbytes, "loss": len(case.scores) * self.real.itemsize}
        if occupancy:
            sizes["occupancy"] = case.used.size * self.real.itemsize
        rows = {"row_nodes": 8, "rows": len(self.scores)} if row_nodes is not None else {}
        unplaced = self.problem(**rows)
        sizes |= {"saved": unplaced.saved_size(), "workspace": unplaced.workspace_size()}
        shifts = {"scores": misalignment * self.scores.itemsize, "workspace": 3}
        shifts["saved"] = saved_offset
        self.places, end = {}, 0
        for name, size in sizes.items():
            start = (end // GUARD + 2) * GUARD + shifts.get(name, 0)
            self.places[name], end = slice(start, start + size), start + size
        self.image = np.full(end + GUARD, POISON, np.uint8)
        for name, array in self.inputs.items():
            self.image[self.places[name]] = array.reshape(-1).view(np.uint8)

    def _swap(self, array):
        return array.swapaxes(0, 1) if self.time_major else array

    def problem(self, address_of=lambda name: 0, **changes):
        arrays = {
            name: (
                address_of(name) if name in self.inputs else array.ctypes.data,
                array.itemsize,
                name.encode(),
            )
            for name, array in self.integers.items()
        }
        return _binding.Problem(
            **arrays | self.options | {"scores": address_of("scores")} | changes
        )

    def run(self, *steps):
        """Returns loss and gradient.

        Each step is some stages, or (stages, first, count) for just those frames, or with
        `row_nodes` just those rows.
        """
        steps = steps or (GATHER | LATTICE | SCATTER,)
        before = self.image.copy()
        with self.device.holding(self.image) as base:
            for step in steps:
                stages, *chunk = (int(number) for number in np.atleast_1d(step))
                self._compute(base, len(steps) > 1 or stages & 3 != 3, stages, *chunk)
        for name in {self.gradient_name, "loss", "occupancy", "saved", "workspace"} & {
            *self.places
        }:
            before[self.places[name]] = self.image[self.places[name]]
        assert np.array_equal(before, self.image), "an input or a guard was written"
        gradient = self.view(self.gradient_name, self.scores.dtype).reshape(self.scores.shape)
        results = [self.view("loss", self.real), self._swap(gradient)]
        if "occupancy" in self.places:
            results.append(self.view("occupancy", self.real).reshape(self.case.used.shape))
        return tuple(result.copy() for result in results)

    def view(self, name, dtype=np.uint8):
        return self.image[self.places[name]].view(dtype)

    def _compute(self, base, keeps_saved, stages, first=0, count=None):
        def address_of(name):
            return base + self.places[name].start if name in self.places else 0

        if "row_nodes" in self.inputs:
            count = len(self.scores) if count is None else count
            rows = {"row_nodes": address_of("row_nodes") + 8 * first, "rows": count}
            skipped = first * self.options["strides"][0] * self.scores.itemsize
        else:
            rows = {"chunk_start": first, "chunk_frames": count or 0}
            skipped = first * self.options["strides"][1] * self.scores.itemsize
        scores = address_of("scores") + skipped if stages & (GATHER | SCATTER) else 0
        problem = self.problem(address_of, scores=scores, strides=self.score_strides, **rows)
        saved = address_of("saved") if keeps_saved else 0
        # At the end of its place, so that a pass that takes more than it asked for hits the guard.
        workspace_bytes = problem.workspace_size(stages, saved)
        assert workspace_bytes <= len(self.view("workspace"))
        problem.compute(
            stages,
            workspace=base + self.places["workspace"].stop - workspace_bytes,
            workspace_bytes=workspace_bytes,
            loss=address_of("loss"),
            gradient=address_of(self.gradient_name) + skipped,
            gradient_strides=self.options["strides"],
            scale=address_of("scale"),
            saved=saved,
            saved_bytes=problem.saved_size(),
            occupancy=address_of("occupancy"),
        )


def run(device, case, **options):
    return Call(device, case, **options).run()


def in_every_order(device, case, **options):
    """`run`, which must give the same bits in whatever order the shim runs the threads."""
    orders = ORDERS if isinstance(device, Shim) else ORDERS[:2]
    results = [run(device.reset(order), case, **options) for order in orders]
    for other in results[1:]:
        assert_same_bits(other, results[0])
    return results[0]


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        np.testing.assert_array_equal(result.astype(float), other.astype(float))
