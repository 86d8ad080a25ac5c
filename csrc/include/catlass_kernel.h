// What a library of kernels for catlass_ep must define. It is C99, and links to nothing of ours.
//
// Each function that can fail returns NULL, or a message. The message must stay valid until the same thread
// next calls the library, as a literal does. No function may throw or jump out.
#ifndef CATLASS_KERNEL_H_
#define CATLASS_KERNEL_H_

#include <stddef.h>
#include <stdint.h>

// It changes whenever anything in this file does. A library that was built with another is refused.
#define CATLASS_KERNEL_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

// Element types have ONNX's numbers. These are the usual ones.
enum {
  CATLASS_ABSENT = 0,  // an optional input or output that the node leaves out
  CATLASS_FLOAT32 = 1,
  CATLASS_UINT8 = 2,
  CATLASS_INT8 = 3,
  CATLASS_INT32 = 6,
  CATLASS_INT64 = 7,
  CATLASS_FLOAT16 = 10,
  CATLASS_BFLOAT16 = 16
};

// A dense, row-major tensor, as the model stores it.
typedef struct CatlassArray {
  int32_t type;
  int32_t rank;          // before a run, -1 if it is unknown
  const int64_t* sizes;  // before a run, -1 for a size that is unknown
  int64_t count;         // of elements; -1 likewise
  int32_t is_constant;
  const void* data;
} CatlassArray;

// A node, before it runs. All that it points to is valid only during the call that gets it.
typedef struct CatlassNode CatlassNode;
struct CatlassNode {
  const char* name;
  const char* domain;          // "ai.catlass", "com.microsoft", or "" for ONNX's own ops
  const CatlassArray* inputs;  // one for each input that the op may have
  size_t input_count;
  const int32_t* output_types;  // likewise
  size_t output_count;
  const char* isa;  // the instruction set that the session uses, such as "avx2"
  // Attributes have their defaults filled in. A name that the op lacks, or another type, fails the node.
  int64_t (*integer)(const CatlassNode* node, const char* name);
  float (*real)(const CatlassNode* node, const char* name);
  const char* (*text)(const CatlassNode* node, const char* name);
  const int64_t* (*integers)(const CatlassNode* node, const char* name, size_t* count);
};

// One run of a node. Only the thread that gets it may call its functions.
typedef struct CatlassRun CatlassRun;
struct CatlassRun {
  const CatlassArray* inputs;  // one that `prepare` has dropped is absent
  size_t input_count;
  // Each output of the node must be asked for, once. After NULL, the kernel should return at once. An output
  // may be the very memory of an input, as a KV cache is.
  void* (*output)(const CatlassRun* run, size_t index, const int64_t* sizes, int32_t rank);
  int32_t threads;
  // Calls work(context, item, thread) for each item from 0 to items - 1, and returns when all are done. No
  // two calls at the same time have the same `thread`, which is below `threads`. Items must not wait on each
  // other.
  void (*parallel_for)(const CatlassRun* run, int64_t items,
                       void (*work)(void* context, int64_t item, int32_t thread), void* context);
};

typedef struct CatlassKernel {
  const char* op_type;  // such as "RmsNorm" or "MatMulNBits"
  const char* name;     // for rules: letters, digits and underscores
  // Optional. It returns why it does not take the node, if so. It should be quick, and gets no data.
  const char* (*declines)(const CatlassNode* node);
  // Optional. It is called once, with the constants' data, and may pack them into a state of its own. It may
  // set bit i of `dropped` if runs will not need the constant input i, whose memory can then be freed.
  const char* (*prepare)(const CatlassNode* node, void** state, uint64_t* dropped);
  // Several runs may share a state at the same time.
  const char* (*run)(const void* state, const CatlassRun* run);
  // Optional. It is called once for each `prepare` that succeeded.
  void (*release)(void* state);
} CatlassKernel;

typedef struct CatlassKernels {
  int32_t version;
  size_t count;
  const CatlassKernel* kernels;
} CatlassKernels;

#ifdef _WIN32
#define CATLASS_KERNELS_EXPORT __declspec(dllexport)
#else
#define CATLASS_KERNELS_EXPORT __attribute__((visibility("default")))
#endif

// The library's one entry point, which CATLASS_KERNELS defines.
CATLASS_KERNELS_EXPORT const CatlassKernels* catlass_kernels(void);

// Lists a library's kernels: CATLASS_KERNELS({...}, {...})
#define CATLASS_KERNELS(...)                                                                               \
  const CatlassKernels* catlass_kernels(void) {                                                            \
    static const CatlassKernel kernels[] = {__VA_ARGS__};                                                  \
    static const CatlassKernels all = {CATLASS_KERNEL_VERSION, sizeof kernels / sizeof *kernels, kernels}; \
    return &all;                                                                                           \
  }

#ifdef __cplusplus
}
#endif
#endif
