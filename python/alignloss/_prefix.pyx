# cython: language_level=3
"""The kernels of src/prefix/prefix.h, call for call. The caller has checked shapes and indices."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t

from alignloss._binding cimport alignloss_status, check
from alignloss._binding cimport release_gil, signal_handler_raised, take_gil

cdef extern from "prefix/prefix.h" nogil:
    enum:
        ALIGNLOSS_CAPACITY_STEP

    ctypedef struct Table "alignloss_prefix_table":
        int32_t is_double, threads
        int64_t samples, classes, blank, capacity
        const int64_t* lengths
        void* logs
        void* shares
        double* peaks
        int32_t (*should_stop)(void*) noexcept nogil

    ctypedef struct Frames "alignloss_prefix_frames":
        const void* logs
        int64_t sample_stride, frame_stride
        const int64_t* counts

    ctypedef struct Prefixes "alignloss_prefixes":
        int64_t count, frames
        const double* forward
        const int64_t* samples
        const int64_t* last_labels
        int64_t first, end

    ctypedef struct Span "alignloss_prefix_span":
        pass

    ctypedef struct Scores "alignloss_prefix_scores":
        const int64_t* candidates
        int64_t width
        void* scores
        void* weights
        Span* spans

    ctypedef struct Children "alignloss_prefix_children":
        int64_t count
        const int64_t* parents
        const int64_t* labels
        double* forward
        double* in_label

    alignloss_status alignloss_prefix_append(const Table*, const Frames*)
    alignloss_status alignloss_prefix_score(const Table*, const Prefixes*, const Scores*)
    alignloss_status alignloss_prefix_advance(const Table*, const Prefixes*, const Children*)

CAPACITY_STEP, SPAN_BYTES = ALIGNLOSS_CAPACITY_STEP, sizeof(Span)


cdef void* at(array) except? NULL:
    cdef Py_buffer view
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    cdef void* address = view.buf
    PyBuffer_Release(&view)
    return address


cdef Table as_table(table, int32_t threads) except *:
    cdef Table c
    c.samples, c.classes, c.capacity = table.logs.shape
    c.is_double, c.threads, c.blank = table.logs.itemsize == 8, threads, table.blank
    c.logs, c.shares, c.peaks = at(table.logs), at(table.shares), <double*>at(table.peaks)
    c.lengths, c.should_stop = <int64_t*>at(table.lengths), signal_handler_raised
    return c


cdef Prefixes as_prefixes(prefixes) except *:
    cdef Prefixes c
    c.count, c.frames = prefixes.forward.shape[0], prefixes.forward.shape[2] - 1
    c.forward, c.samples = <double*>at(prefixes.forward), <int64_t*>at(prefixes.samples)
    c.last_labels = <int64_t*>at(prefixes.last_labels)
    c.first, c.end, _ = prefixes.window.indices(c.frames)
    return c


def append(table, logs, counts, int32_t threads):
    cdef Table c = as_table(table, threads)
    cdef Frames frames = Frames(
        at(logs),
        logs.strides[0] // logs.itemsize,
        logs.strides[1] // logs.itemsize,
        <int64_t*>at(counts),
    )
    cdef void* thread = release_gil()
    cdef alignloss_status status = alignloss_prefix_append(&c, &frames)
    take_gil(thread)
    check(status)


def score(table, prefixes, candidates, scores, weights, spans, int32_t threads):
    cdef Table c = as_table(table, threads)
    cdef Prefixes given = as_prefixes(prefixes)
    cdef Scores out = Scores(
        <int64_t*>at(candidates), scores.shape[1], at(scores), at(weights), <Span*>at(spans)
    )
    cdef void* thread = release_gil()
    cdef alignloss_status status = alignloss_prefix_score(&c, &given, &out)
    take_gil(thread)
    check(status)


def advance(table, prefixes, parents, labels, forward, in_label, int32_t threads):
    cdef Table c = as_table(table, threads)
    cdef Prefixes given = as_prefixes(prefixes)
    cdef Children children = Children(
        len(parents),
        <int64_t*>at(parents),
        <int64_t*>at(labels),
        <double*>at(forward),
        <double*>at(in_label),
    )
    cdef void* thread = release_gil()
    cdef alignloss_status status = alignloss_prefix_advance(&c, &given, &children)
    take_gil(thread)
    check(status)
