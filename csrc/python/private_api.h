// What the Python module calls in the plugin library. Private: it changes with every release.
//
// Functions that can fail return 0 and give their result to `reply`, or return 1 and give it the error.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/export.h"
#include "registry/user_kernels.h"

struct CatlassReply {
  void (*take)(void* state, const char* text, size_t size);
  void* state;
};

struct CatlassRecord;
struct CatlassPlan;

// dtype is ONNX's number, or 0 for an input or output that is left out.
struct CatlassTensor {
  int dtype;
  int rank;
  const int64_t* sizes;
  const void* data;
  size_t bytes;
};

// The member that suits the attribute's type is read; a single integer is a list of one.
struct CatlassAttribute {
  const int64_t* integers;
  size_t count;
  float real;
  const char* text;
};

// One run of one of our ops, with every attribute and output in the schema's order. `allocate` may return
// null.
struct CatlassOpCall {
  const char* type;
  const CatlassTensor* inputs;
  size_t input_count;
  const CatlassAttribute* attributes;
  size_t attribute_count;
  const int* output_types;
  size_t output_count;
  void* (*allocate)(void* state, size_t index, const int64_t* sizes, int rank);
  void* state;
};

// JSON: the version, the instruction sets, the options, and each op's schema and kernels.
CATLASS_EXPORT int catlass_describe(CatlassReply reply);
// JSON: the GPU's name, memory and counts of work, and its ops' kernels. Loads the CUDA library.
CATLASS_EXPORT int catlass_describe_gpu(CatlassReply reply);
CATLASS_EXPORT bool catlass_has_cuda_library();
// JSON: the op type and the name of each kernel in the options' library, and the tuning file's signatures.
CATLASS_EXPORT int catlass_check_options(const char* const* keys, const char* const* values, size_t count,
                                         CatlassReply reply);
// The kernel that the options' rules give a node, or nothing.
CATLASS_EXPORT int catlass_rule_for(const char* const* keys, const char* const* values, size_t count,
                                    const char* op_type, const char* node_name, CatlassReply reply);
CATLASS_EXPORT int catlass_register_kernel(const char* op_type, const char* name,
                                           catlass::KernelBuilder builder, CatlassReply reply);
CATLASS_EXPORT int catlass_register_backend(const char* name, catlass::KernelBuilder builder,
                                            CatlassReply reply);
CATLASS_EXPORT int catlass_run_op(const char* const* keys, const char* const* values, size_t count,
                                  const CatlassOpCall* request, CatlassReply reply);
// JSON: the default number of threads, and the memory that the process may use. `root` holds /proc and /sys.
CATLASS_EXPORT int catlass_resources(const char* root, CatlassReply reply);
// JSON: the measured read bandwidth and arithmetic peaks.
CATLASS_EXPORT int catlass_measure_limits(const char* isa, int threads, CatlassReply reply);

// These hand on the functions of platform/system.h. catlass_give_back frees the pages that lie wholly within.
CATLASS_EXPORT int catlass_own_library(CatlassReply reply);
CATLASS_EXPORT void catlass_enforce_sigterm(unsigned seconds);
CATLASS_EXPORT uint8_t* catlass_map_memory(int64_t bytes, int page_size);
CATLASS_EXPORT void catlass_unmap_memory(uint8_t* start, int64_t bytes);
CATLASS_EXPORT int catlass_give_back(uint8_t* first, uint8_t* end, CatlassReply reply);
CATLASS_EXPORT int catlass_try_lock(const char* path, intptr_t* lock, CatlassReply reply);
CATLASS_EXPORT void catlass_unlock(intptr_t lock);

// Null if memory ran out.
CATLASS_EXPORT CatlassRecord* catlass_record_create();
CATLASS_EXPORT void catlass_record_release(CatlassRecord* record);
// Sessions that this thread creates write to `record`, until it is called again; null stops that.
CATLASS_EXPORT void catlass_record_select(CatlassRecord* record);
CATLASS_EXPORT int catlass_record_read(const CatlassRecord* record, CatlassReply reply);

// A step plan of the session that `record` belongs to. `names` lists the inputs, and then the outputs. If the
// graph allows no plan, the error says why.
CATLASS_EXPORT int catlass_plan_create(const CatlassRecord* record, const char* const* names, size_t inputs,
                                       size_t outputs, CatlassPlan** plan, CatlassReply reply);
CATLASS_EXPORT void catlass_plan_release(CatlassPlan* plan);
CATLASS_EXPORT int catlass_plan_bind(CatlassPlan* plan, bool is_output, size_t index,
                                     const CatlassTensor* tensor, CatlassReply reply);
CATLASS_EXPORT int catlass_plan_run(CatlassPlan* plan, CatlassReply reply);
// Valid until the next run.
CATLASS_EXPORT int catlass_plan_output(const CatlassPlan* plan, size_t index, CatlassTensor* tensor,
                                       CatlassReply reply);
// JSON: the members of StepCounts.
CATLASS_EXPORT int catlass_plan_counts(const CatlassPlan* plan, CatlassReply reply);
