# cython: language_level=3
"""The kernels of src/joiner/joiner.h, call for call. An array is an address, or 0 for none."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uintptr_t

from alignloss._binding cimport ALIGNLOSS_CPU, ALIGNLOSS_CUDA, alignloss_status, check
from alignloss._binding cimport release_gil, signal_handler_raised, take_gil

cdef extern from "joiner/joiner.h" nogil:
    enum:
        ALIGNLOSS_TANH
        ALIGNLOSS_RELU
        ALIGNLOSS_GELU
        ALIGNLOSS_SIGMOID
        ALIGNLOSS_SILU
        ALIGNLOSS_LEAKY_RELU
        ALIGNLOSS_WIDTH_STEP
        ALIGNLOSS_MOST_BOUNDED_DURATIONS

    ctypedef struct Layer "alignloss_hidden_layer":
        int32_t dtype, device, threads, rounds_sums, activation, least_kept
        void* stream
        int64_t samples, frames, positions, units, width
        const void* encoded
        const void* predicted
        double negative_slope
        const uint32_t* unit_keys
        const uint32_t* node_keys
        int32_t (*should_stop)(void*) noexcept nogil

    ctypedef struct Rows "alignloss_hidden_rows":
        const int64_t* nodes
        int64_t count
        void* values

    ctypedef struct Probes "alignloss_probes":
        const void* rows
        const void* terms

    ctypedef struct Bounds "alignloss_bounds":
        Probes shared, own
        int32_t durations
        double relative_error
        const void* longest_hidden
        const uint8_t* is_wanted
        void* arcs

    ctypedef struct Choice "alignloss_choice":
        const void* occupancy
        const void* loss
        int32_t margin_bits
        uint8_t* is_unknown
        uint8_t* is_chosen
        uint8_t* is_used

    alignloss_status alignloss_joiner_rows(const Layer*, const Rows*)
    alignloss_status alignloss_joiner_backward(const Layer*, const Rows*, void*, void*)
    alignloss_status alignloss_joiner_bound(const Layer*, const Bounds*)
    alignloss_status alignloss_joiner_choose(const Layer*, const Choice*)

ACTIVATIONS = {
    "tanh": ALIGNLOSS_TANH,
    "relu": ALIGNLOSS_RELU,
    "gelu": ALIGNLOSS_GELU,
    "sigmoid": ALIGNLOSS_SIGMOID,
    "silu": ALIGNLOSS_SILU,
    "leaky_relu": ALIGNLOSS_LEAKY_RELU,
}
WIDTH_STEP, MOST_BOUNDED_DURATIONS = ALIGNLOSS_WIDTH_STEP, ALIGNLOSS_MOST_BOUNDED_DURATIONS


cdef inline void* at(uintptr_t address) noexcept:
    return <void*>address


cdef class Kernels:
    """For one hidden layer, whose `sizes` are N, T, the positions, the units and the width."""

    cdef Layer c

    def __init__(
        self,
        *,
        int32_t dtype,
        tuple sizes,
        tuple sides,
        bint rounds_sums,
        str activation,
        double negative_slope,
        tuple keys,
        int32_t least_kept,
        int32_t threads,
        stream,
    ):
        # With no stream, it is on the CPU.
        c = &self.c
        c.dtype, c.threads, c.stream = dtype, threads, at(stream or 0)
        c.device = ALIGNLOSS_CPU if stream is None else ALIGNLOSS_CUDA
        c.samples, c.frames, c.positions, c.units, c.width = sizes
        c.encoded, c.predicted, c.rounds_sums = at(sides[0]), at(sides[1]), rounds_sums
        c.activation, c.negative_slope = ACTIVATIONS[activation], negative_slope
        c.unit_keys, c.node_keys = <uint32_t*>at(keys[0]), <uint32_t*>at(keys[1])
        c.least_kept, c.should_stop = least_kept, signal_handler_raised

    def rows(self, uintptr_t nodes, int64_t count, uintptr_t values):
        cdef Rows rows = Rows(<int64_t*>nodes, count, at(values))
        cdef void* thread = release_gil()
        cdef alignloss_status status = alignloss_joiner_rows(&self.c, &rows)
        take_gil(thread)
        check(status)

    def backward(
        self, uintptr_t nodes, int64_t count, uintptr_t gradient, uintptr_t encoded, uintptr_t predicted
    ):
        cdef Rows rows = Rows(<int64_t*>nodes, count, at(gradient))
        cdef void* thread = release_gil()
        cdef alignloss_status status = alignloss_joiner_backward(
            &self.c, &rows, at(encoded), at(predicted)
        )
        take_gil(thread)
        check(status)

    def bound(
        self,
        shared,
        own,
        int32_t durations,
        double relative_error,
        uintptr_t longest_hidden,
        uintptr_t is_wanted,
        uintptr_t arcs,
    ):
        cdef Bounds bounds = Bounds(
            Probes(at(shared[0]), at(shared[1])),
            Probes(at(own[0]), at(own[1])),
            durations,
            relative_error,
            at(longest_hidden),
            <uint8_t*>is_wanted,
            at(arcs),
        )
        cdef void* thread = release_gil()
        cdef alignloss_status status = alignloss_joiner_bound(&self.c, &bounds)
        take_gil(thread)
        check(status)

    def choose(
        self,
        uintptr_t occupancy,
        uintptr_t loss,
        int32_t margin_bits,
        uintptr_t is_unknown,
        uintptr_t is_chosen,
        uintptr_t is_used,
    ):
        cdef Choice choice = Choice(
            at(occupancy),
            at(loss),
            margin_bits,
            <uint8_t*>is_unknown,
            <uint8_t*>is_chosen,
            <uint8_t*>is_used,
        )
        cdef void* thread = release_gil()
        cdef alignloss_status status = alignloss_joiner_choose(&self.c, &choice)
        take_gil(thread)
        check(status)
