// What the Python module calls in the plugin library. Private: it changes with every release.
//
// Functions that can fail return 0 and give their result to `reply`, or return 1 and give it the error.
#pragma once

#include <cstddef>

#define CATLASS_API extern "C" __attribute__((visibility("default")))

struct CatlassReply {
  void (*take)(void* state, const char* text, size_t size);
  void* state;
};

struct CatlassRecord;

// JSON: the version, the instruction sets, the options, and each op's schema and kernels.
CATLASS_API int catlass_describe(CatlassReply reply);
CATLASS_API int catlass_check_options(const char* const* keys, const char* const* values, size_t count,
                                      CatlassReply reply);
// JSON: the measured read bandwidth and arithmetic peaks.
CATLASS_API int catlass_measure_limits(const char* isa, int threads, CatlassReply reply);

// Null if memory ran out.
CATLASS_API CatlassRecord* catlass_record_create();
CATLASS_API void catlass_record_release(CatlassRecord* record);
// Sessions that this thread creates write to `record`, until it is called again; null stops that.
CATLASS_API void catlass_record_select(CatlassRecord* record);
CATLASS_API int catlass_record_read(const CatlassRecord* record, CatlassReply reply);
