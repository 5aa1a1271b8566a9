# The C interface's declarations, and the part of the binding that other extensions may call.

from libc.stdint cimport int32_t, int64_t, uintptr_t

cdef extern from "alignloss.h" nogil:
    ctypedef enum alignloss_status:
        ALIGNLOSS_OK
        ALIGNLOSS_INVALID_ARGUMENT
        ALIGNLOSS_UNAVAILABLE
        ALIGNLOSS_INTERRUPTED

    enum:
        ALIGNLOSS_CTC
        ALIGNLOSS_CTC_UNMERGED
        ALIGNLOSS_RNNT
        ALIGNLOSS_TDT
        ALIGNLOSS_ARCS
        ALIGNLOSS_MONOTONIC
        ALIGNLOSS_FLOAT32
        ALIGNLOSS_FLOAT64
        ALIGNLOSS_FLOAT16
        ALIGNLOSS_BFLOAT16
        ALIGNLOSS_CPU
        ALIGNLOSS_CUDA
        ALIGNLOSS_NATIVE
        ALIGNLOSS_CUDNN
        ALIGNLOSS_GATHER
        ALIGNLOSS_LATTICE
        ALIGNLOSS_SCATTER
        ALIGNLOSS_CLEAR
        ALIGNLOSS_EACH
        ALIGNLOSS_SUM
        ALIGNLOSS_MEAN
        ALIGNLOSS_MEAN_PER_LABEL
        ALIGNLOSS_BLANK_LABELS_AFTER_A_BLANK
        ALIGNLOSS_BLANK_LABELS_LIKE_OTHERS

    ctypedef struct alignloss_integers:
        const void* data
        int32_t is_int64
        const char* name

    ctypedef struct alignloss_list:
        const int32_t* data
        int64_t count

    ctypedef struct alignloss_strides:
        int64_t sample, frame, position

    ctypedef struct alignloss_problem:
        int32_t kind, dtype
        int64_t samples, frames, positions, classes
        const void* scores
        alignloss_strides score_strides
        int32_t from_log_probs
        alignloss_integers targets, input_lengths, target_lengths
        int32_t flat_targets, integers_on_device
        int64_t flat_target_count, max_target_length
        int64_t blank
        int32_t zero_infinity
        int64_t chunk_start, chunk_frames
        const int64_t* row_nodes
        int64_t rows, allow_blank_labels
        int32_t device, backend, threads
        int64_t lattice_bytes
        void* stream
        int32_t (*should_stop)(void*) noexcept nogil

    ctypedef struct alignloss_buffers:
        void* loss
        void* gradient
        alignloss_strides gradient_strides
        const void* scale
        void* saved
        size_t saved_bytes
        void* workspace
        size_t workspace_bytes
        void* occupancy
        int64_t reduction
        void* total
        int64_t* label_frames
        void* label_log_probs

    ctypedef struct alignloss_alignment:
        int64_t* path
        void* frame_log_probs
        void* log_prob
        void* workspace
        size_t workspace_bytes

    alignloss_status alignloss_align_workspace_size(const alignloss_problem*, size_t*)
    alignloss_status alignloss_align(const alignloss_problem*, const alignloss_alignment*)
    alignloss_status alignloss_validate(const alignloss_problem*)
    alignloss_status alignloss_saved_size(const alignloss_problem*, size_t*)
    alignloss_status alignloss_workspace_size(const alignloss_problem*, size_t*)
    alignloss_status alignloss_pass_workspace_size(
        const alignloss_problem*, int32_t, const void*, size_t*
    )
    alignloss_status alignloss_prepare(const alignloss_problem*)
    alignloss_status alignloss_compute(const alignloss_problem*, int32_t, const alignloss_buffers*)
    alignloss_status alignloss_choose_backend(const alignloss_problem*, int32_t*, const char**)
    alignloss_status alignloss_upload_integers(const int64_t*, int64_t, int64_t*, void*)
    const char* alignloss_last_error()
    alignloss_status alignloss_set_num_threads(int32_t)
    int32_t alignloss_get_num_threads()
    alignloss_status alignloss_instruction_set(const char**)
    const char* alignloss_version()

cdef extern from "core/options.h":
    enum:
        ALIGNLOSS_INTEGER
        ALIGNLOSS_REAL

    ctypedef struct alignloss_option:
        int type
        size_t offset

    const alignloss_option* alignloss_find_option(const char*)

cdef extern from *:
    """
    #include "core/system.h"

    /* Once Python is exiting, taking its lock ends a daemon thread, and unwinding through a
       framework's C++ frames would abort the process. */
    __attribute__((unused)) static inline void take_gil(void* state) {
      ALIGNLOSS_WITHOUT_UNWINDING(PyEval_RestoreThread(state));
    }
    """
    void* release_gil "PyEval_SaveThread"()
    void take_gil(void* state)


cdef int check(alignloss_status status, invalid=*) except -1
cdef int32_t signal_handler_raised(void* context) noexcept nogil


cdef class Problem:
    cdef alignloss_problem c
    cdef list kept_alive
    cdef object error

    cdef int start(self, error, int32_t threads) except -1
    cdef int set_options(self, dict options) except -1
    cdef alignloss_integers as_integers(self, tuple given) except *
    cdef alignloss_integers copy_of(self, list values) except *
    cdef int upload(self, list values, int64_t* destination) except -1
    cdef Problem copy(self)
    cdef int set_scores(self, scores, strides, row_nodes, int64_t rows) except -1
    cpdef object admit_blank_labels(self, warn, int64_t rule=*)
    cpdef size_t saved_size(self) except? 0
    cdef int run_on_host(
        self, int32_t stages, alignloss_buffers* buffers, const int64_t* score_rows=*
    ) except -1
    cdef int run(
        self, int32_t stages, const alignloss_buffers* buffers, const int64_t* score_rows=*
    ) except -1


cpdef object check_sizes(tuple shape, tuple target_shape, bint cuda=*, error=*)
